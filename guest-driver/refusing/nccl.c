#define REASON "Margay does not forward NCCL; with PyTorch, use the gloo backend"
#include "refuse.h"

const char *ncclGetErrorString(int status) { return status ? REASON : "no error"; }

const char *ncclGetLastError(void) { return REASON; }
