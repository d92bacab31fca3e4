//! The blocking work of transfers: allocating, copying, reading and writing.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::sync::{Arc, OnceLock};

use rankwise_engine::compute::Tensor;
use rankwise_engine::device::TransferDirection::{self, CpuToGpu, GpuToCpu};
use rankwise_engine::device::pinned_as_left;
use rankwise_engine::element::DType;
use rankwise_engine::machine::Machine;
use rankwise_engine::pending::Pending;
use rankwise_engine::{Result, error};

use super::usage::{Lease, Usage};
use super::{HostBuffer, OnDevice, Settings, Tier};

pub(super) struct Mover {
    pub(super) settings: Settings,
    pub(super) usage: Arc<Usage>,
    pub(super) machine: Machine,
    /// It has no name, so nothing is left behind however the process ends.
    file: OnceLock<Result<File>>,
}

impl Mover {
    pub(super) fn new(settings: Settings, usage: Arc<Usage>, machine: Machine) -> Self {
        Self { settings, usage, machine, file: OnceLock::new() }
    }

    pub(super) fn file(&self) -> Result<&File> {
        let dir = &self.settings.dir;
        let open = || std::fs::create_dir_all(dir).and_then(|()| tempfile::tempfile_in(dir));
        let file = self.file.get_or_init(|| open().map_err(|cause| self.disk_error("make", cause)));
        file.as_ref().map_err(Clone::clone)
    }

    fn disk_error(&self, verb: &str, cause: std::io::Error) -> rankwise_engine::Error {
        error::system(
            format!("{verb} the file in offload.dir ({})", self.settings.dir.display()),
            cause,
        )
    }

    pub(super) fn on_device(&self, lease: Lease) -> Result<OnDevice> {
        let tensor = Tensor::zeros(self.settings.gpu.as_ref(), DType::F32, [1, lease.len])?;
        Ok(OnDevice { tensor, lease })
    }

    pub(super) fn on_host(&self, len: usize) -> Result<HostBuffer> {
        let lease = self.usage.take(Tier::Cpu, len)?;
        Ok(match &self.settings.gpu {
            Some(gpu) => HostBuffer { plain: Vec::new(), pinned: Some(gpu.pinned(len)?), lease },
            None => HostBuffer {
                plain: Tensor::zeros(None, DType::F32, [1, len])?.into_vec()?,
                pinned: None,
                lease,
            },
        })
    }

    /// Room for values that are about to be set.
    pub(super) fn unset_on_device(&self, lease: Lease) -> Result<OnDevice> {
        let Some(gpu) = &self.settings.gpu else { return self.on_device(lease) };
        let tensor = Tensor::empty_on(gpu, DType::F32, [1, lease.len])?;
        tensor.mark_ready().map(|()| OnDevice { tensor, lease })
    }

    pub(super) fn unset_on_host(&self, len: usize) -> Result<HostBuffer> {
        let Some(gpu) = &self.settings.gpu else { return self.on_host(len) };
        let lease = self.usage.take(Tier::Cpu, len)?;
        Ok(HostBuffer { plain: Vec::new(), pinned: Some(pinned_as_left(gpu, len)?), lease })
    }

    /// A GPU only queues the copy, and the result then comes at its end.
    pub(super) fn copy(
        &self,
        direction: TransferDirection,
        here: &mut HostBuffer,
        there: &mut OnDevice,
    ) -> Result<Option<Pending<()>>> {
        let HostBuffer { plain, pinned, .. } = here;
        match (pinned, there.on_gpu().is_some(), direction) {
            (Some(pinned), true, _) => return there.tensor.queue_copy(direction, pinned).map(Some),
            (None, false, CpuToGpu) => there.tensor.view_mut().host()?.copy_from_slice(plain),
            (None, false, GpuToCpu) => plain.copy_from_slice(there.tensor.view().host()?),
            _ => return Err(foreign()),
        }
        Ok(None)
    }

    pub(super) fn read(&self, offset: u64, len: usize) -> Result<HostBuffer> {
        let mut buffer = self.unset_on_host(len)?;
        let read = self.file()?.read_exact_at(bytemuck::cast_slice_mut(&mut buffer), offset);
        read.map(|()| buffer).map_err(|cause| self.disk_error("read", cause))
    }

    pub(super) fn write(&self, offset: u64, buffer: &HostBuffer) -> Result<()> {
        let written = self.file()?.write_all_at(bytemuck::cast_slice(buffer), offset);
        written.map_err(|cause| self.disk_error("write", cause))
    }
}

fn foreign() -> rankwise_engine::Error {
    error::system("copy a buffer", "it comes from an offload actor with another kind of device")
}
