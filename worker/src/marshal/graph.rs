//! The parameters of graph nodes. What a structure points at follows it in the message.

use margay_abi::flags::launch_extra;
use margay_abi::*;
use margay_wire::codec::Writer;
use margay_wire::handles::Owners;
use margay_wire::messages::Callback;

use super::memory::{check_copy, forbid};
use super::{Argument, Outcome, PackedArguments, Update};
use crate::callbacks::{self, Uses};
use crate::frame::{Failure, Frame, expect_len};
use crate::hooks;

/// A node's function, or its kernel in that place.
fn target(node: &KernelNodeParams) -> Function {
    match node.function.is_null() {
        true => Function(node.kernel.0),
        false => node.function,
    }
}

impl Argument for KernelNodeParams {
    fn decode(frame: &mut Frame<'_>) -> Result<Self, Failure> {
        let node: Self = frame.arguments.get()?;
        let arguments = frame.bytes()?;
        let objects = frame.objects();
        let (kernel, context) = match node.function.is_null() {
            true => (objects.handle(node.kernel)?, objects.handle(node.context)?),
            false => Default::default(),
        };
        let mut node = Self {
            function: objects.handle(node.function)?,
            kernel,
            context,
            params: HostPtr::NULL,
            extra: HostPtr::NULL,
            ..node
        };
        let start = frame.keep(arguments.to_vec());
        // NVIDIA's driver lets a node be cooperative only if it has a list of parameters.
        match hooks::describe_function(frame, target(&node)) {
            Ok(info) if info.args_len() == arguments.len() => {
                let place = |&[offset, _]: &[u32; 2]| HostPtr(start.0 + offset as usize);
                node.params = frame.keep(info.params.iter().map(place).collect());
            }
            _ => {
                let mut packed = vec![PackedArguments::default()];
                node.extra = packed[0].point_at(start, arguments.len());
                frame.keep(packed);
            }
        }
        Ok(node)
    }
}

impl Outcome for KernelNodeParams {
    fn encode(&self, frame: &mut Frame<'_>, owners: Owners) -> Result {
        let info = hooks::describe_function(frame, target(self))?;
        let mut arguments = vec![0; info.args_len()];
        // SAFETY: the driver returned one of the two lists, for a kernel with these parameters.
        unsafe {
            for (index, &[offset, size]) in info.params.iter().enumerate() {
                let (offset, size) = (offset as usize, size as usize);
                let start = match self.params.is_null() {
                    false => HostPtr(self.params.0 + 8 * index).read()?,
                    true => HostPtr(packed_buffer(self.extra)?.0 + offset),
                };
                arguments[offset..][..size].copy_from_slice(start.slice(size)?);
            }
        }
        let objects = frame.objects();
        let as_kernel = objects
            .id(Kernel(self.function.0))
            .map(|kernel| Function(kernel.0));
        frame.results.put(Self {
            function: as_kernel.unwrap_or_else(|| objects.reveal(self.function, owners)),
            kernel: objects.id(self.kernel).unwrap_or_default(),
            context: objects.id(self.context).unwrap_or_default(),
            params: HostPtr::NULL,
            extra: HostPtr::NULL,
            ..*self
        });
        frame.results.put_list(&info.params);
        frame.results.put_list(&arguments);
        Ok(())
    }
}

/// # Safety
/// `extra` must be null or a well-formed `extra` list.
unsafe fn packed_buffer(mut extra: HostPtr) -> Result<HostPtr> {
    // SAFETY: the caller vouches for the list, which is read no further than its end.
    unsafe {
        while let key @ 1.. = extra.read::<u64>()? {
            if key == u64::from(launch_extra::BUFFER_POINTER_AS_INT) {
                return HostPtr(extra.0 + 8).read();
            }
            extra.0 += 16;
        }
    }
    Err(Status::INVALID_VALUE)
}

impl Argument for HostNodeParams {
    fn decode(frame: &mut Frame<'_>) -> Result<Self, Failure> {
        let Self {
            function,
            user_data,
        } = frame.arguments.get()?;
        if function.is_null() {
            return Ok(Self::default());
        }
        let key = callbacks::register(
            Callback {
                function,
                user_data,
                ..Callback::default()
            },
            Uses::Many,
        )?;
        Ok(Self {
            function: callbacks::host_function(),
            user_data: key,
        })
    }
}

impl Outcome for HostNodeParams {
    fn encode(&self, frame: &mut Frame<'_>, _: Owners) -> Result {
        let Callback {
            function,
            user_data,
            ..
        } = callbacks::find(self.user_data).ok_or(Status::INVALID_VALUE)?;
        frame.results.put(Self {
            function,
            user_data,
        });
        Ok(())
    }
}

impl Argument for MemOpNodeParams {
    fn decode(frame: &mut Frame<'_>) -> Result<Self, Failure> {
        let node: Self = frame.arguments.get()?;
        let operations = frame.list::<MemOp>()?;
        expect_len(&operations, node.count)?;
        Ok(Self {
            context: frame.objects().handle(node.context)?,
            operations: frame.keep(operations),
            ..node
        })
    }
}

impl Outcome for MemOpNodeParams {
    fn encode(&self, frame: &mut Frame<'_>, owners: Owners) -> Result {
        // SAFETY: the driver returned the list and its length.
        let operations = unsafe { self.operations.slice::<MemOp>(self.count as usize) }?;
        let context = frame.objects().reveal(self.context, owners);
        frame.results.put(Self {
            context,
            operations: HostPtr::NULL,
            ..*self
        });
        frame.results.put_list(operations);
        Ok(())
    }
}

impl Argument for MemAllocNodeParams {
    fn decode(frame: &mut Frame<'_>) -> Result<Self, Failure> {
        let node: Self = frame.arguments.get()?;
        let access = frame.list::<AccessDesc>()?;
        expect_len(&access, node.access_count)?;
        forbid(node.properties.win32_security)?;
        Ok(Self {
            access: frame.keep(access),
            ..node
        })
    }
}

impl Outcome for MemAllocNodeParams {
    fn encode(&self, frame: &mut Frame<'_>, _: Owners) -> Result {
        // SAFETY: the driver returned the list and its length.
        let access = unsafe { self.access.slice::<AccessDesc>(self.access_count) }?;
        frame.results.put(Self {
            access: HostPtr::NULL,
            ..*self
        });
        frame.results.put_list(access);
        Ok(())
    }
}

impl Update for MemAllocNodeParams {
    fn encode(&self, frame: &mut Frame<'_>, _: Owners) -> Result {
        frame.results.put(self.address);
        Ok(())
    }
}

impl Argument for NodeParams {
    fn decode(frame: &mut Frame<'_>) -> Result<Self, Failure> {
        let kind = frame.arguments.get()?;
        let objects = frame.objects();
        let params = match kind {
            NodeType::KERNEL => Union::new(frame.argument::<KernelNodeParams>()?),
            NodeType::HOST => Union::new(frame.argument::<HostNodeParams>()?),
            NodeType::MEM_ALLOC => Union::new(frame.argument::<MemAllocNodeParams>()?),
            NodeType::MEM_FREE => Union::new(frame.argument::<DevicePtr>()?),
            NodeType::BATCH_MEM_OP => Union::new(frame.argument::<MemOpNodeParams>()?),
            NodeType::WAIT_EVENT | NodeType::EVENT_RECORD => Union::new(frame.argument::<Event>()?),
            NodeType::EMPTY => Union::zeroed(),
            NodeType::MEMCPY => {
                let node: MemcpyNodeParams = frame.arguments.get()?;
                Union::new(MemcpyNodeParams {
                    context: objects.handle(node.context)?,
                    copy: check_copy(frame, node.copy)?,
                    ..node
                })
            }
            NodeType::MEMSET => {
                let node: MemsetNodeParamsV2 = frame.arguments.get()?;
                super::memory::require_rows(node.destination, node.pitch, node.height)?;
                Union::new(MemsetNodeParamsV2 {
                    context: objects.handle(node.context)?,
                    ..node
                })
            }
            NodeType::GRAPH => {
                let node: ChildGraphNodeParams = frame.arguments.get()?;
                Union::new(ChildGraphNodeParams {
                    graph: objects.handle(node.graph)?,
                    ..node
                })
            }
            _ => return Err(Status::INVALID_VALUE.into()),
        };
        Ok(Self {
            kind,
            params,
            ..Self::default()
        })
    }
}

impl Update for NodeParams {
    fn encode(&self, frame: &mut Frame<'_>, owners: Owners) -> Result {
        match self.kind {
            NodeType::MEM_ALLOC => {
                Update::encode(&self.params.member::<MemAllocNodeParams>(), frame, owners)
            }
            _ => Ok(()),
        }
    }
}

impl Argument for InstantiateParams {
    fn decode(frame: &mut Frame<'_>) -> Result<Self, Failure> {
        let flags = frame.argument()?;
        Ok(Self {
            flags,
            upload_stream: frame.argument()?,
            ..Self::default()
        })
    }
}

impl Update for InstantiateParams {
    fn encode(&self, frame: &mut Frame<'_>, owners: Owners) -> Result {
        frame.results.put(self.result);
        self.error_node.encode(frame, owners)
    }
}

impl Outcome for UpdateResultInfo {
    fn encode(&self, frame: &mut Frame<'_>, owners: Owners) -> Result {
        let [error_node, error_from_node] = [self.error_node, self.error_from_node]
            .map(|node| frame.objects().reveal(node, owners));
        frame.results.put(Self {
            error_node,
            error_from_node,
            ..*self
        });
        Ok(())
    }
}
