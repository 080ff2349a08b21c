//! The types that both ends pass as their bytes.

/// Gives a macro the types that hold no handle, pointer or device, so that neither end need look
/// into them. `margay_abi`'s names and [`Callback`](crate::messages::Callback) must be in scope.
#[macro_export]
macro_rules! for_plain_types {
    ($apply:ident) => {
        $apply! {
            u8, u32, i32, u64, usize, f32, Callback,
            DeviceAttribute, PeerAttribute, AtomicOperation, ExecAffinityType, ExecAffinity,
            Limit, CacheConfig, SharedConfig,
            FunctionAttribute, FunctionLoadingState, ModuleLoadingMode, JitInputType,
            PointerAttribute, PoolAttribute, Access, AllocationType,
            AddressMode, FilterMode, ArrayFormat, ArrayDescriptor, Array3DDescriptor,
            SparseProperties, MemoryRequirements, TextureDesc, ResourceViewDesc,
            CaptureMode, CaptureStatus, NodeType, EdgeData, GraphMemAttribute,
        }
    };
}
