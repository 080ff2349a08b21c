//! The parameters of graph nodes. What a structure points at follows it in the message.

use std::mem::offset_of;

use margay_abi::*;
use margay_wire::codec::{Reader, Writer};
use margay_wire::handles::is_kind;

use super::places::{at_site, for_program};
use super::{Argument, Outcome, Results, Update, keep};
use crate::api::pack_arguments;
use crate::call::Request;
use crate::session::session;
use crate::{callbacks, report, thread};

impl Argument for KernelNodeParams {
    fn encode(&self, request: &mut Request) -> Result {
        let target = if self.function.is_null() {
            Function(self.kernel.0)
        } else {
            self.function
        };
        if target.is_null() {
            return Err(Status::INVALID_VALUE);
        }
        let mut arguments = Vec::new();
        // SAFETY: see the parent module's comment.
        unsafe { pack_arguments(session()?, target, self.params, self.extra, &mut arguments) }?;
        // A library's kernel runs in the current context, unless the node names one.
        if is_kind(target.0, HandleKind::Kernel)
            && self.context.is_null()
            && !thread::context().is_null()
        {
            request.require_site(thread::site())?;
        }
        request.note_handle(self.function.0, offset_of!(Self, function));
        request.note_handle(self.kernel.0, offset_of!(Self, kernel));
        request.note_words(session()?, &arguments);
        request.bytes.put(*self);
        request.bytes.put_list(&arguments);
        Ok(())
    }
}

impl Outcome for KernelNodeParams {
    fn decode(results: &mut Results<'_>) -> Result<Self> {
        let node: Self = results.take(Reader::get)?;
        let layout = results.take(Reader::list::<[u32; 2]>)?;
        let arguments = keep(results.subject, 0, results.take(Reader::bytes)?);
        let pointers: Vec<_> = layout
            .iter()
            .map(|&[offset, _]| HostPtr(arguments.0 + offset as usize))
            .collect();
        Ok(Self {
            params: keep(results.subject, 1, &pointers),
            kernel: Kernel(session()?.registry.read().namesakes.public(node.kernel.0)),
            ..node
        })
    }
}

impl Argument for HostNodeParams {
    fn encode(&self, request: &mut Request) -> Result {
        request.bytes.put(*self);
        callbacks::start()
    }
}

impl Outcome for HostNodeParams {
    fn decode(results: &mut Results<'_>) -> Result<Self> {
        results.take(Reader::get)
    }
}

impl Argument for MemOpNodeParams {
    fn encode(&self, request: &mut Request) -> Result {
        request.bytes.put(*self);
        // SAFETY: see the parent module's comment.
        MemOp::encode_all(
            unsafe { self.operations.slice(self.count as usize) }?,
            request,
        )
    }
}

impl Outcome for MemOpNodeParams {
    fn decode(results: &mut Results<'_>) -> Result<Self> {
        let node: Self = results.take(Reader::get)?;
        Ok(Self {
            operations: keep(results.subject, 0, &results.take(Reader::list::<MemOp>)?),
            ..node
        })
    }
}

impl Argument for MemAllocNodeParams {
    fn encode(&self, request: &mut Request) -> Result {
        session()?.registry.write().has_graph_memory = true;
        let mut node = *self;
        node.properties.location = at_site(node.properties.location, request)?;
        request.bytes.put(node);
        // SAFETY: see the parent module's comment.
        AccessDesc::encode_all(unsafe { self.access.slice(self.access_count) }?, request)
    }
}

impl Outcome for MemAllocNodeParams {
    fn decode(results: &mut Results<'_>) -> Result<Self> {
        let mut node: Self = results.take(Reader::get)?;
        let mut access = results.take(Reader::list::<AccessDesc>)?;
        let locations = access.iter_mut().map(|access| &mut access.location);
        for location in locations.chain([&mut node.properties.location]) {
            *location = for_program(*location, results)?;
        }
        Ok(Self {
            access: keep(results.subject, 0, &access),
            ..node
        })
    }
}

impl Update for MemAllocNodeParams {
    fn decode(&mut self, results: &mut Results<'_>) -> Result {
        self.address = Outcome::decode(results)?;
        session()?.space.claim_for_device(self.address, self.len)
    }
}

impl Argument for NodeParams {
    fn encode(&self, request: &mut Request) -> Result {
        if self.reserved0 != [0; 3] || self.reserved2 != 0 {
            return Err(Status::INVALID_VALUE);
        }
        request.bytes.put(self.kind);
        let params = &self.params;
        match self.kind {
            NodeType::KERNEL => params.member::<KernelNodeParams>().encode(request)?,
            NodeType::HOST => params.member::<HostNodeParams>().encode(request)?,
            NodeType::MEM_ALLOC => params.member::<MemAllocNodeParams>().encode(request)?,
            NodeType::BATCH_MEM_OP => params.member::<MemOpNodeParams>().encode(request)?,
            NodeType::MEM_FREE => request.bytes.put(params.member::<DevicePtr>()),
            NodeType::WAIT_EVENT | NodeType::EVENT_RECORD => {
                session()?.registry.write().has_graph_events = true;
                request.bytes.put(params.member::<Event>())
            }
            NodeType::MEMCPY => request.bytes.put(params.member::<MemcpyNodeParams>()),
            NodeType::MEMSET => {
                let node = params.member::<MemsetNodeParamsV2>();
                request.bytes.put(node);
                request.note_address(node.destination)?
            }
            NodeType::GRAPH => request.bytes.put(params.member::<ChildGraphNodeParams>()),
            NodeType::EMPTY => {}
            kind if kind.name().is_some() => {
                return Err(report::refuse(
                    &format!("a graph node of type {kind:?}"),
                    "it is not implemented",
                ));
            }
            _ => return Err(Status::INVALID_VALUE),
        }
        Ok(())
    }
}

impl Update for NodeParams {
    fn decode(&mut self, results: &mut Results<'_>) -> Result {
        match self.kind {
            NodeType::MEM_ALLOC => {
                Update::decode(self.params.member_mut::<MemAllocNodeParams>(), results)
            }
            _ => Ok(()),
        }
    }
}

impl Argument for InstantiateParams {
    fn encode(&self, request: &mut Request) -> Result {
        // Without that flag, callers leave the stream as it comes.
        let uploads = self.flags & u64::from(flags::instantiate::UPLOAD) != 0;
        self.flags.encode(request)?;
        if uploads {
            return self.upload_stream.encode(request);
        }
        request.bytes.put(Stream::NULL);
        Ok(())
    }
}

impl Update for InstantiateParams {
    fn decode(&mut self, results: &mut Results<'_>) -> Result {
        self.result = Outcome::decode(results)?;
        self.error_node = Outcome::decode(results)?;
        Ok(())
    }
}
