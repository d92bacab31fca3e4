//! rankwise's errors as Python's.

use pyo3::prelude::*;

/// The exception of `rankwise.errors` for an error.
pub(crate) fn raise(py: Python<'_>, error: &rankwise::Error) -> PyErr {
    let details = serde_json::to_string(error).unwrap_or_else(|_| "{}".to_owned());
    let made = py
        .import("rankwise.errors")
        .and_then(|errors| errors.call_method1("of_native", (error.to_string(), details)));
    made.map_or_else(|failure| failure, PyErr::from_value)
}
