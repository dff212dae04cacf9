//! Folding PyTorch's dispatch: the frames between a call of a module or an operator and the code that does its work.

use crate::recording::Place;

/// Python functions, each after the end of its file's path.
const PYTHON: [(&str, &str); 6] = [
    ("/torch/nn/modules/module.py", "_wrapped_call_impl"),
    ("/torch/nn/modules/module.py", "_call_impl"),
    ("/torch/nn/modules/module.py", "inner"),
    ("/torch/_ops.py", "__call__"),
    ("/torch/_jit_internal.py", "fn"),
    ("/torch/utils/_contextlib.py", "decorate_context"),
];
const OPERATOR: &str = "at::_ops::";
/// How native names start.
const NATIVE: [&str; 14] = [
    OPERATOR,
    "c10::Dispatcher::",
    "c10::OperatorHandle::",
    "c10::TypedOperatorHandle::",
    "c10::KernelFunction::",
    "c10::BoxedKernel::",
    "c10::callUnboxedKernelFunction",
    "c10::impl::BoxedKernelWrapper::",
    "c10::impl::wrap_kernel_functor_unboxed",
    "c10::impl::make_boxed_from_unboxed_functor::",
    "c10::impl::call_functor_with_args_from_stack",
    "at::wrapper_",
    "torch::autograd::VariableType::",
    "torch::ADInplaceOrView::",
];

/// A C++ name without its return type, the arguments of its templates, its parameters and unnamed namespaces.
fn plain_name(place: &Place) -> String {
    let (mut depth, mut name) = (0, String::new());
    for one in place.function.as_deref().unwrap_or_default().replace("(anonymous namespace)::", "").chars() {
        match one {
            '(' if depth == 0 => break,
            '<' => depth += 1,
            '>' => depth -= 1,
            ' ' if depth == 0 => name.clear(),
            _ if depth == 0 => name.push(one),
            _ => {}
        }
    }
    name
}

fn is_dispatch(place: &Place) -> bool {
    if place.address.is_some() {
        let name = plain_name(place);
        return NATIVE.iter().any(|start| name.starts_with(start));
    }
    let name = place.function.as_deref().and_then(|name| name.rsplit('.').next());
    let is_in = |end| place.file.as_deref().is_some_and(|file| file.ends_with(end));
    PYTHON.iter().any(|&(file, function)| name == Some(function) && is_in(file))
}

/// Frames are innermost first. Of each dispatch, one frame with the operator's name is left, unless its kernel has that name.
pub(super) fn fold(frames: &[Place]) -> Vec<Place> {
    let mut kept = Vec::<Place>::new();
    for place in frames {
        if !is_dispatch(place) {
            kept.push(place.clone());
        } else if let Some((operator, _)) =
            plain_name(place).strip_prefix(OPERATOR).and_then(|rest| rest.split_once("::"))
            && kept.last().is_none_or(|inner| plain_name(inner).rsplit("::").next() != Some(operator))
        {
            kept.push(Place { function: Some(format!("aten::{operator}")), ..place.clone() });
        }
    }
    kept
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_dispatch_leaves_at_most_its_operator() {
        let place = |function: &str, file: Option<&str>| Place {
            function: Some(function.into()),
            file: file.map(Into::into),
            address: file.is_none().then(|| "/torch/lib/libtorch_cpu.so+0x10".into()),
            ..Place::default()
        };
        let module = Some("/v/site-packages/torch/nn/modules/module.py");
        let frames = [
            place("at::native::relu(at::Tensor const&)", None),
            place(
                "c10::impl::wrap_kernel_functor_unboxed_<c10::X<at::Tensor (at::Tensor const&)>, int>::call(int)",
                None,
            ),
            place("at::_ops::relu::redispatch(c10::DispatchKeySet, at::Tensor const&)", None),
            place("torch::autograd::VariableType::(anonymous namespace)::relu(c10::DispatchKeySet)", None),
            place("at::_ops::relu::call(at::Tensor const&)", None),
            place("at::Tensor c10::Dispatcher::callWithDispatchKeySlowPath<at::Tensor, int>(int)", None),
            place("at::_ops::linear::call(at::Tensor const&)", None),
            place("Net.inner", Some("/job/module.py")),
            place("Module._call_impl", module),
            place("_wrapped_call_impl", module),
            place("Module.to", module),
        ];
        let names: Vec<_> = fold(&frames).into_iter().filter_map(|place| place.function).collect();
        assert_eq!(names, ["at::native::relu(at::Tensor const&)", "aten::linear", "Net.inner", "Module.to"]);
    }
}
