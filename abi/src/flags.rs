//! Flag bits, by the calls that take them.

c_flags! {
    /// For creating a context.
    context = "CU_CTX_" {
        SCHED_SPIN = 1,
        SCHED_YIELD = 2,
        SCHED_BLOCKING_SYNC = 4,
        SCHED_MASK = 7,
        MAP_HOST = 8,
        LMEM_RESIZE_TO_MAX = 0x10,
        COREDUMP_ENABLE = 0x20,
        USER_COREDUMP_ENABLE = 0x40,
        SYNC_MEMOPS = 0x80,
    }

    /// For creating a stream.
    stream = "CU_STREAM_" { NON_BLOCKING = 1 }

    /// For creating an event.
    event = "CU_EVENT_" { BLOCKING_SYNC = 1, DISABLE_TIMING = 2, INTERPROCESS = 4 }

    /// For recording an event.
    event_record = "CU_EVENT_RECORD_" { EXTERNAL = 1 }

    /// For making a stream wait for an event.
    event_wait = "CU_EVENT_WAIT_" { EXTERNAL = 1 }

    /// For making a stream wait for a value. With none of the first three, it waits for at least the value.
    wait_value = "CU_STREAM_WAIT_VALUE_" { EQ = 1, AND = 2, NOR = 3, FLUSH = 1 << 30 }

    /// For writing a value in stream order.
    write_value = "CU_STREAM_WRITE_VALUE_" { NO_MEMORY_BARRIER = 1 }

    /// For changing what a capture's next node depends on.
    capture_dependencies = "CU_STREAM_" { ADD_CAPTURE_DEPENDENCIES = 0, SET_CAPTURE_DEPENDENCIES = 1 }

    /// For allocating pinned memory.
    host_alloc = "CU_MEMHOSTALLOC_" { PORTABLE = 1, DEVICEMAP = 2, WRITECOMBINED = 4 }

    /// For registering host memory.
    host_register = "CU_MEMHOSTREGISTER_" { PORTABLE = 1, DEVICEMAP = 2, IOMEMORY = 4, READ_ONLY = 8 }

    /// For allocating and attaching managed memory.
    attach = "CU_MEM_ATTACH_" { GLOBAL = 1, HOST = 2, SINGLE = 4 }

    /// For opening another process's allocation.
    ipc = "CU_IPC_MEM_" { LAZY_ENABLE_PEER_ACCESS = 1 }

    /// For asking the granularity of virtual memory.
    granularity = "CU_MEM_ALLOC_GRANULARITY_" { MINIMUM = 0, RECOMMENDED = 1 }

    /// For creating an array.
    array = "CUDA_ARRAY3D_" {
        LAYERED = 1,
        SURFACE_LDST = 2,
        CUBEMAP = 4,
        TEXTURE_GATHER = 8,
        DEPTH_TEXTURE = 0x10,
        COLOR_ATTACHMENT = 0x20,
        SPARSE = 0x40,
        DEFERRED_MAPPING = 0x80,
    }

    /// For creating a texture.
    texture = "CU_TRSF_" {
        READ_AS_INTEGER = 1,
        NORMALIZED_COORDINATES = 2,
        SRGB = 0x10,
        DISABLE_TRILINEAR_OPTIMIZATION = 0x20,
        SEAMLESS_CUBEMAP = 0x40,
    }

    /// For occupancy queries.
    occupancy = "CU_OCCUPANCY_" { DISABLE_CACHING_OVERRIDE = 1 }

    /// For instantiating a graph.
    instantiate = "CUDA_GRAPH_INSTANTIATE_FLAG_" {
        AUTO_FREE_ON_LAUNCH = 1,
        UPLOAD = 2,
        DEVICE_LAUNCH = 4,
        USE_NODE_PRIORITY = 8,
    }

    /// For creating a user object.
    user_object = "CU_USER_OBJECT_" { NO_DESTRUCTOR_SYNC = 1 }

    /// For giving a graph a user object.
    graph_user_object = "CU_GRAPH_USER_OBJECT_" { MOVE = 1 }

    /// For looking a function up by name.
    proc_address = "CU_GET_PROC_ADDRESS_" { LEGACY_STREAM = 1, PER_THREAD_DEFAULT_STREAM = 2 }

    /// The keys of a launch's `extra` list. They are plain values, not bits.
    launch_extra = "CU_LAUNCH_PARAM_" { END_AS_INT = 0, BUFFER_POINTER_AS_INT = 1, BUFFER_SIZE_AS_INT = 2 }
}
