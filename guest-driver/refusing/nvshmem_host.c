#define REASON "Margay does not forward NVSHMEM"
#include "refuse.h"

/* The static part of NVSHMEM, which is linked into programs, refers to this. */
int nvshmem_selected_device_transport;

/* NVSHMEM_STATUS_NOT_INITIALIZED */
int nvshmemid_init_status(void) { return 0; }

void nvshmem_info_get_version(int *major, int *minor) { *major = *minor = 0; }
