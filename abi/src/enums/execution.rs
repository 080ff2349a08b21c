//! Enumerations of contexts, streams, modules and launches.

c_enums! {
    /// A resource limit of a context.
    Limit = "CUlimit", "CU_LIMIT_" {
        STACK_SIZE = 0,
        PRINTF_FIFO_SIZE = 1,
        MALLOC_HEAP_SIZE = 2,
        DEV_RUNTIME_SYNC_DEPTH = 3,
        DEV_RUNTIME_PENDING_LAUNCH_COUNT = 4,
        MAX_L2_FETCH_GRANULARITY = 5,
        PERSISTING_L2_CACHE_SIZE = 6,
        SHMEM_SIZE = 7,
        CIG_ENABLED = 8,
        CIG_SHMEM_FALLBACK_ENABLED = 9,
    }

    /// A split between cache and shared memory.
    CacheConfig = "CUfunc_cache", "CU_FUNC_CACHE_PREFER_" {
        NONE = 0,
        SHARED = 1,
        L1 = 2,
        EQUAL = 3,
    }

    /// A shared memory bank size.
    SharedConfig = "CUsharedconfig", "CU_SHARED_MEM_CONFIG_" {
        DEFAULT_BANK_SIZE = 0,
        FOUR_BYTE_BANK_SIZE = 1,
        EIGHT_BYTE_BANK_SIZE = 2,
    }

    /// A way to confine a context to part of a device.
    ExecAffinityType = "CUexecAffinityType", "CU_EXEC_AFFINITY_TYPE_" {
        SM_COUNT = 0,
    }

    /// A property of a kernel.
    FunctionAttribute = "CUfunction_attribute", "CU_FUNC_ATTRIBUTE_" {
        MAX_THREADS_PER_BLOCK = 0,
        SHARED_SIZE_BYTES = 1,
        CONST_SIZE_BYTES = 2,
        LOCAL_SIZE_BYTES = 3,
        NUM_REGS = 4,
        PTX_VERSION = 5,
        BINARY_VERSION = 6,
        CACHE_MODE_CA = 7,
        MAX_DYNAMIC_SHARED_SIZE_BYTES = 8,
        PREFERRED_SHARED_MEMORY_CARVEOUT = 9,
        CLUSTER_SIZE_MUST_BE_SET = 10,
        REQUIRED_CLUSTER_WIDTH = 11,
        REQUIRED_CLUSTER_HEIGHT = 12,
        REQUIRED_CLUSTER_DEPTH = 13,
        NON_PORTABLE_CLUSTER_SIZE_ALLOWED = 14,
        CLUSTER_SCHEDULING_POLICY_PREFERENCE = 15,
    }

    /// An option of the compiler and linker.
    JitOption = "CUjit_option", "CU_JIT_" {
        MAX_REGISTERS = 0,
        THREADS_PER_BLOCK = 1,
        WALL_TIME = 2,
        INFO_LOG_BUFFER = 3,
        INFO_LOG_BUFFER_SIZE_BYTES = 4,
        ERROR_LOG_BUFFER = 5,
        ERROR_LOG_BUFFER_SIZE_BYTES = 6,
        OPTIMIZATION_LEVEL = 7,
        TARGET_FROM_CUCONTEXT = 8,
        TARGET = 9,
        FALLBACK_STRATEGY = 10,
        GENERATE_DEBUG_INFO = 11,
        LOG_VERBOSE = 12,
        GENERATE_LINE_INFO = 13,
        CACHE_MODE = 14,
        NEW_SM3X_OPT = 15,
        FAST_COMPILE = 16,
        GLOBAL_SYMBOL_NAMES = 17,
        GLOBAL_SYMBOL_ADDRESSES = 18,
        GLOBAL_SYMBOL_COUNT = 19,
        LTO = 20,
        FTZ = 21,
        PREC_DIV = 22,
        PREC_SQRT = 23,
        FMA = 24,
        REFERENCED_KERNEL_NAMES = 25,
        REFERENCED_KERNEL_COUNT = 26,
        REFERENCED_VARIABLE_NAMES = 27,
        REFERENCED_VARIABLE_COUNT = 28,
        OPTIMIZE_UNUSED_DEVICE_VARIABLES = 29,
        POSITION_INDEPENDENT_CODE = 30,
        MIN_CTA_PER_SM = 31,
        MAX_THREADS_PER_BLOCK = 32,
        OVERRIDE_DIRECTIVE_VALUES = 33,
        SPLIT_COMPILE = 34,
    }

    /// The format of a linker input.
    JitInputType = "CUjitInputType", "CU_JIT_" {
        INPUT_CUBIN = 0,
        INPUT_PTX = 1,
        INPUT_FATBINARY = 2,
        INPUT_OBJECT = 3,
        INPUT_LIBRARY = 4,
        INPUT_NVVM = 5,
        NUM_INPUT_TYPES = 6,
    }

    /// An option for loading a library.
    LibraryOption = "CUlibraryOption", "CU_LIBRARY_" {
        HOST_UNIVERSAL_FUNCTION_AND_DATA_TABLE = 0,
        BINARY_IS_PRESERVED = 1,
    }

    /// When a module's kernels are loaded.
    ModuleLoadingMode = "CUmoduleLoadingMode", "CU_MODULE_" {
        EAGER_LOADING = 1,
        LAZY_LOADING = 2,
    }

    /// Whether a kernel is loaded.
    FunctionLoadingState = "CUfunctionLoadingState", "CU_FUNCTION_LOADING_STATE_" {
        UNLOADED = 0,
        LOADED = 1,
    }

    /// An attribute of a launch, a stream or a kernel node.
    LaunchAttributeId = "CUlaunchAttributeID", "CU_LAUNCH_ATTRIBUTE_" {
        IGNORE = 0,
        ACCESS_POLICY_WINDOW = 1,
        COOPERATIVE = 2,
        SYNCHRONIZATION_POLICY = 3,
        CLUSTER_DIMENSION = 4,
        CLUSTER_SCHEDULING_POLICY_PREFERENCE = 5,
        PROGRAMMATIC_STREAM_SERIALIZATION = 6,
        PROGRAMMATIC_EVENT = 7,
        PRIORITY = 8,
        MEM_SYNC_DOMAIN_MAP = 9,
        MEM_SYNC_DOMAIN = 10,
        PREFERRED_CLUSTER_DIMENSION = 11,
        LAUNCH_COMPLETION_EVENT = 12,
        DEVICE_UPDATABLE_KERNEL_NODE = 13,
        PREFERRED_SHARED_MEMORY_CARVEOUT = 14,
        NVLINK_UTIL_CENTRIC_SCHEDULING = 16,
    }

    /// A stream memory operation.
    MemOpType = "CUstreamBatchMemOpType", "CU_STREAM_MEM_OP_" {
        WAIT_VALUE_32 = 1,
        WRITE_VALUE_32 = 2,
        WAIT_VALUE_64 = 4,
        WRITE_VALUE_64 = 5,
        BARRIER = 6,
        FLUSH_REMOTE_WRITES = 3,
    }

    /// Whether a stream is being captured.
    CaptureStatus = "CUstreamCaptureStatus", "CU_STREAM_CAPTURE_STATUS_" {
        NONE = 0,
        ACTIVE = 1,
        INVALIDATED = 2,
    }

    /// Which calls a capture forbids meanwhile.
    CaptureMode = "CUstreamCaptureMode", "CU_STREAM_CAPTURE_MODE_" {
        GLOBAL = 0,
        THREAD_LOCAL = 1,
        RELAXED = 2,
    }

    /// The outcome of looking a function up by name.
    SymbolStatus = "CUdriverProcAddressQueryResult", "CU_GET_PROC_ADDRESS_" {
        SUCCESS = 0,
        SYMBOL_NOT_FOUND = 1,
        VERSION_NOT_SUFFICIENT = 2,
    }

    /// An atomic operation whose support can be queried.
    AtomicOperation = "CUatomicOperation", "CU_ATOMIC_OPERATION_" {
        INTEGER_ADD = 0,
        INTEGER_MIN = 1,
        INTEGER_INCREMENT = 3,
        INTEGER_DECREMENT = 4,
        AND = 5,
        OR = 6,
        XOR = 7,
        EXCHANGE = 8,
        CAS = 9,
        FLOAT_ADD = 10,
        FLOAT_MIN = 11,
    }

    /// The kind of a graph node.
    NodeType = "CUgraphNodeType", "CU_GRAPH_NODE_TYPE_" {
        KERNEL = 0,
        MEMCPY = 1,
        MEMSET = 2,
        HOST = 3,
        GRAPH = 4,
        EMPTY = 5,
        WAIT_EVENT = 6,
        EVENT_RECORD = 7,
        EXT_SEMAS_SIGNAL = 8,
        EXT_SEMAS_WAIT = 9,
        MEM_ALLOC = 10,
        MEM_FREE = 11,
        BATCH_MEM_OP = 12,
        CONDITIONAL = 13,
    }

    /// The outcome of instantiating a graph.
    InstantiateResult = "CUgraphInstantiateResult", "CUDA_GRAPH_INSTANTIATE_" {
        SUCCESS = 0,
        ERROR = 1,
        INVALID_STRUCTURE = 2,
        NODE_OPERATION_NOT_SUPPORTED = 3,
        MULTIPLE_CTXS_NOT_SUPPORTED = 4,
        CONDITIONAL_HANDLE_UNUSED = 5,
    }

    /// The outcome of updating an executable graph.
    UpdateResult = "CUgraphExecUpdateResult", "CU_GRAPH_EXEC_UPDATE_" {
        SUCCESS = 0,
        ERROR = 1,
        ERROR_TOPOLOGY_CHANGED = 2,
        ERROR_NODE_TYPE_CHANGED = 3,
        ERROR_FUNCTION_CHANGED = 4,
        ERROR_PARAMETERS_CHANGED = 5,
        ERROR_NOT_SUPPORTED = 6,
        ERROR_UNSUPPORTED_FUNCTION_CHANGE = 7,
        ERROR_ATTRIBUTES_CHANGED = 8,
    }

    /// A figure of the memory that graphs allocate.
    GraphMemAttribute = "CUgraphMem_attribute", "CU_GRAPH_MEM_ATTR_" {
        USED_MEM_CURRENT = 0,
        USED_MEM_HIGH = 1,
        RESERVED_MEM_CURRENT = 2,
        RESERVED_MEM_HIGH = 3,
    }
}
