//! `rankwise._native`: sessions, groups and calls on raw memory. The Python package knows of tensors, and keeps
//! each alive while a call has it. No thread of rankwise ever takes the GIL or drops a Python object.

mod blocking;
mod call;
mod errors;
mod group;
mod memory;
mod queued;
mod wait;

#[pyo3::pymodule]
mod _native {
    use pyo3::prelude::*;

    #[pymodule_export]
    use crate::group::{Group, start};
    #[pymodule_export]
    use crate::queued::{Completions, Queued};

    /// This host's addresses but for loopback and link-local ones, each with the length of its network's prefix.
    #[pyfunction]
    fn addresses() -> PyResult<Vec<String>> {
        let all = if_addrs::get_if_addrs()?.into_iter();
        let usable = all.filter(|it| it.is_oper_up() && !it.is_loopback() && !it.is_link_local());
        let shown = usable.map(|it| match it.addr {
            if_addrs::IfAddr::V4(own) => format!("{}/{}", own.ip, own.prefixlen),
            if_addrs::IfAddr::V6(own) => format!("{}/{}", own.ip, own.prefixlen),
        });
        Ok(shown.collect())
    }
}
