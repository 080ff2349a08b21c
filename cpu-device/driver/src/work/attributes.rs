//! The attributes of streams, launches and kernel nodes.

use margay_abi::{
    AccessPolicyWindow, LaunchAttributeId as Id, LaunchAttributeValue, Result, Status, Union,
};

use crate::check::{ensure, valid};
use crate::device::MAX_ACCESS_POLICY_BYTES;
use crate::stream::{GREATEST_PRIORITY, LEAST_PRIORITY};

const PERSISTING: u32 = 2;
const SYNC_POLICY_AUTO: u32 = 1;
const SYNC_POLICY_BLOCKING: u32 = 4;

/// The attributes that have been set. All but `COOPERATIVE` are hints, which are only reported back.
#[derive(Clone, Default)]
pub struct Attributes(Vec<(Id, LaunchAttributeValue)>);

impl Attributes {
    /// Checks that streams have an attribute.
    pub fn check_for_stream(id: Id) -> Result {
        valid(matches!(
            id,
            Id::ACCESS_POLICY_WINDOW
                | Id::SYNCHRONIZATION_POLICY
                | Id::PRIORITY
                | Id::MEM_SYNC_DOMAIN_MAP
                | Id::MEM_SYNC_DOMAIN
        ))
    }

    /// Checks that kernels have an attribute.
    pub fn check_for_kernel(id: Id) -> Result {
        valid(id.name().is_some() && id != Id::SYNCHRONIZATION_POLICY)
    }

    /// Checks that kernel nodes have an attribute.
    pub fn check_for_node(id: Id) -> Result {
        valid(!matches!(
            id,
            Id::IGNORE | Id::PROGRAMMATIC_EVENT | Id::LAUNCH_COMPLETION_EVENT
        ))?;
        Self::check_for_kernel(id)
    }

    /// Whether they ask for a cooperative launch.
    pub fn is_cooperative(&self) -> bool {
        self.get(Id::COOPERATIVE).member::<u32>() != 0
    }

    /// These attributes, asking for a cooperative launch or not.
    pub fn with_cooperative(mut self, cooperative: bool) -> Self {
        self.put(Id::COOPERATIVE, Union::new(u32::from(cooperative)));
        self
    }

    fn put(&mut self, id: Id, value: LaunchAttributeValue) {
        self.0.retain(|(known, _)| *known != id);
        self.0.push((id, value));
    }

    /// An attribute's value.
    pub fn get(&self, id: Id) -> LaunchAttributeValue {
        let default = Union::new(if id == Id::SYNCHRONIZATION_POLICY {
            SYNC_POLICY_AUTO
        } else {
            0
        });
        self.0
            .iter()
            .find(|(known, _)| *known == id)
            .map_or(default, |(_, value)| *value)
    }

    /// Checks a value and keeps it, without the bytes that its member does not cover.
    pub fn set(&mut self, id: Id, value: &LaunchAttributeValue) -> Result {
        let word: u32 = value.member();
        let value = match id {
            Id::ACCESS_POLICY_WINDOW => {
                let window = AccessPolicyWindow {
                    padding: 0,
                    ..value.member()
                };
                valid(window.len <= MAX_ACCESS_POLICY_BYTES as usize)?;
                valid((0.0..=1.0).contains(&window.hit_ratio))?;
                valid(window.hit_property <= PERSISTING && window.miss_property < PERSISTING)?;
                Union::new(window)
            }
            Id::CLUSTER_DIMENSION | Id::PREFERRED_CLUSTER_DIMENSION => {
                let extent: [u32; 3] = value.member();
                ensure(
                    extent.iter().all(|&side| side <= 1),
                    Status::INVALID_CLUSTER_SIZE,
                )?;
                Union::new(extent)
            }
            Id::PRIORITY => Union::new(word.cast_signed().clamp(GREATEST_PRIORITY, LEAST_PRIORITY)),
            Id::MEM_SYNC_DOMAIN_MAP => Union::new(value.member::<[u8; 2]>()),
            Id::SYNCHRONIZATION_POLICY => {
                valid((SYNC_POLICY_AUTO..=SYNC_POLICY_BLOCKING).contains(&word))?;
                Union::new(word)
            }
            Id::DEVICE_UPDATABLE_KERNEL_NODE if word != 0 => {
                let reason = "kernels cannot call the runtime";
                return Err(crate::output::unsupported(
                    "updating a node from the device",
                    reason,
                ));
            }
            _ => Union::new(word),
        };
        self.put(id, value);
        Ok(())
    }
}
