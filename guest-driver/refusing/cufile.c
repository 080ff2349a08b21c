#define REASON "Margay does not forward cuFile; read into pinned memory, and copy that"
#include "refuse.h"
