#define REASON "Margay does not forward CUPTI, so profilers see no work on the GPU"
#include "refuse.h"

int cuptiGetResultString(int status, const char **text) {
    if (!text) return 1; /* CUPTI_ERROR_INVALID_PARAMETER */
    *text = status ? "CUPTI_ERROR_NOT_SUPPORTED" : "CUPTI_SUCCESS";
    return 0;
}
