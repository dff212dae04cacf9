//! A loan as a Python object.

use crate::dlpack;
use crate::foreign::Loan;
use millpond::Token;
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use pyo3::types::PyCapsule;
use std::sync::Arc;

/// Its bytes go back when it and all that was made from its capsules have gone.
#[pyclass(module = "millpond._native")]
pub struct Memory(Option<Arc<Loan>>);

impl From<Loan> for Memory {
    fn from(loan: Loan) -> Self {
        Self(Some(Arc::new(loan)))
    }
}

impl Memory {
    fn loan(&self) -> PyResult<&Arc<Loan>> {
        self.0.as_ref().ok_or_else(|| PyValueError::new_err("the memory has been offered to another process"))
    }
}

#[pymethods]
impl Memory {
    #[getter]
    fn address(&self) -> PyResult<usize> {
        Ok(self.loan()?.address())
    }

    #[getter]
    fn size(&self) -> PyResult<usize> {
        Ok(self.loan()?.size())
    }

    fn capsule<'py>(
        &self,
        py: Python<'py>,
        shape: Vec<i64>,
        item: (u8, u8),
        device: [i32; 2],
    ) -> PyResult<Bound<'py, PyCapsule>> {
        dlpack::capsule(py, self.loan()?.clone(), shape, item, device)
    }

    fn is_viewed(&self) -> PyResult<bool> {
        Ok(Arc::strong_count(self.loan()?) > 1)
    }

    fn offer(&mut self) -> PyResult<[u8; Token::LEN]> {
        let token = self.0.take().and_then(Arc::into_inner).and_then(Loan::offer);
        token.map(Token::to_bytes).ok_or_else(|| PyValueError::new_err("only a worker offers memory, and with no view"))
    }
}
