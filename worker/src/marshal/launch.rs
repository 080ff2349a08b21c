//! Launches, their attributes and their arguments.

use margay_abi::flags::launch_extra;
use margay_abi::*;
use margay_wire::codec::Writer;
use margay_wire::handles::Owners;
use margay_wire::messages::Launch;

use super::{Argument, Update};
use crate::frame::{Failure, Frame};

/// A launch's `extra` list, which passes the arguments as one buffer. It works for every image.
#[repr(C)]
#[derive(Clone, Copy, Default, Pod, Zeroable)]
pub struct PackedArguments {
    list: [usize; 5],
    len: usize,
}

impl PackedArguments {
    /// Points the list at `len` bytes, and returns it. `self` must not move while that is in use.
    #[inline]
    pub fn point_at(&mut self, start: HostPtr, len: usize) -> HostPtr {
        self.len = len;
        self.list = [
            launch_extra::BUFFER_POINTER_AS_INT as usize,
            start.0,
            launch_extra::BUFFER_SIZE_AS_INT as usize,
            HostPtr::new(&raw const self.len).0,
            launch_extra::END_AS_INT as usize,
        ];
        if len == 0 {
            HostPtr::NULL
        } else {
            HostPtr::new(self)
        }
    }
}

impl Argument for Launch {
    #[inline]
    fn decode(frame: &mut Frame<'_>) -> Result<Self, Failure> {
        let launch: Self = frame.arguments.get()?;
        Ok(Self {
            function: frame.objects().handle(launch.function)?,
            ..launch
        })
    }
}

impl Argument for LaunchAttribute {
    fn decode(frame: &mut Frame<'_>) -> Result<Self, Failure> {
        let mut attribute: Self = frame.arguments.get()?;
        match attribute.id {
            LaunchAttributeId::PROGRAMMATIC_EVENT | LaunchAttributeId::LAUNCH_COMPLETION_EVENT => {
                let event = attribute.value.member_mut::<Event>();
                *event = frame.objects().handle(*event)?;
            }
            // The driver would write a handle of its own into it.
            LaunchAttributeId::DEVICE_UPDATABLE_KERNEL_NODE => {
                return Err(Status::NOT_SUPPORTED.into());
            }
            // One that is newer than this worker might hold a pointer.
            id if id.name().is_none() => return Err(Status::INVALID_VALUE.into()),
            _ => {}
        }
        Ok(attribute)
    }
}

impl Update for LaunchAttribute {
    fn encode(&self, frame: &mut Frame<'_>, owners: Owners) -> Result {
        let mut attribute = *self;
        if matches!(
            self.id,
            LaunchAttributeId::PROGRAMMATIC_EVENT | LaunchAttributeId::LAUNCH_COMPLETION_EVENT
        ) {
            let event = attribute.value.member_mut::<Event>();
            *event = frame.objects().reveal(*event, owners);
        }
        frame.results.put(attribute);
        Ok(())
    }
}

impl Argument for LaunchConfig {
    fn decode(frame: &mut Frame<'_>) -> Result<Self, Failure> {
        let config: Self = frame.arguments.get()?;
        let attributes = frame.list::<LaunchAttribute>()?;
        crate::frame::expect_len(&attributes, config.attribute_count)?;
        Ok(Self {
            stream: super::stream(frame, config.stream)?,
            attributes: frame.keep(attributes),
            ..config
        })
    }
}
