#define REASON "Margay does not forward cuSPARSELt"
#include "refuse.h"

const char *cusparseLtGetErrorName(int status) {
    return status ? "CUSPARSE_STATUS_NOT_SUPPORTED" : "CUSPARSE_STATUS_SUCCESS";
}

const char *cusparseLtGetErrorString(int status) { return status ? REASON : "success"; }
