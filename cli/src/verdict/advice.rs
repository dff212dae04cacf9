//! What to do about a holder. That follows from the types along its path, or from the library that allocated.

use super::holders::Held;
use super::lines::Line;
use crate::recording::{Hold, Holder, INTERPRETER};
use bytesize::ByteSize;

pub struct Advice {
    pub text: String,
    /// Whether the holder stops growing by itself.
    pub is_bounded: bool,
}

impl Holder {
    fn has_class(&self, is_it: impl Fn(&str) -> bool) -> bool {
        self.path.iter().chain(&self.entry).any(|step| is_it(&step.class))
    }

    /// The name of the attribute or the variable that the path ends at.
    fn last_name(&self) -> &str {
        self.path.iter().rev().map(|step| &*step.access).find(|access| !access.is_empty()).unwrap_or(&self.name)
    }

    /// For holders whose types say what went wrong.
    fn specific_advice(&self) -> Option<Advice> {
        let is_in_cache = self.path.iter().any(|step| step.class.ends_with("_lru_cache_wrapper"));
        let is_bounded = is_in_cache && self.has_class(|class| class.ends_with("_lru_list_elem"));
        let is_hooks =
            self.last_name().contains("hook") && self.path.iter().any(|step| step.class.ends_with("OrderedDict"));
        let text = match (self.by, self.view) {
            (Hold::Cycle, _) => "Objects in a reference cycle wait for the garbage collector, which counts objects and not bytes. \
                                 Break the cycle, as with weakref, or call gc.collect() after each step.".to_owned(),
            (Hold::Nothing, _) => "No change to what your code keeps will free it. See whether this line's result has to be freed or \
                                   closed by a call. Otherwise make the call less often, as by reusing one object, or run it in a \
                                   worker that is replaced now and then.".to_owned(),
            _ if is_hooks => "A hook stays until it is removed, and keeps all that it refers to. Keep the handle that registering \
                              it returns, and call handle.remove() when done.".to_owned(),
            _ if self.has_class(|class| class.contains("autograd::") && class.contains("Backward")) => "A tensor that needs gradients keeps its whole autograd graph. Keep loss.item() or tensor.detach() instead.".to_owned(),
            (_, Some([shown, whole])) => format!(
                "What is kept is a view of {}, which keeps all {} of its base. Keep its {} instead.",
                ByteSize(shown),
                ByteSize(whole),
                if self.has_class(|class| class.contains("TensorImpl")) { ".clone()" } else { ".copy()" }
            ),
            _ if self.is_chain && self.path.last().is_some_and(|step| step.class == "traceback") => {
                "An exception that is raised again adds to its traceback, which keeps each frame's variables. Raise a new \
                 exception each time.".to_owned()
            }
            _ if self.has_class(|class| class == "traceback") => "A kept exception keeps its traceback, and with that each frame's variables. Keep its text \
                 instead, or error.with_traceback(None).".to_owned(),
            _ if is_bounded => "An lru_cache keeps its arguments and results up to its maxsize, and on a method each self. Lower the \
                                maxsize, or keep the result on the object with functools.cached_property.".to_owned(),
            _ if is_in_cache => "An lru_cache with no maxsize keeps every argument and result, and on a method every self. Give it a \
                                 maxsize, or keep the result on the object with functools.cached_property.".to_owned(),
            _ => return None,
        };
        Some(Advice { text, is_bounded })
    }

    fn general_advice(&self) -> String {
        let (name, last) = (self.expression(), self.split_path().0.last());
        let is_queue = self.path.iter().any(|step| step.class.ends_with("Queue"))
            || last.is_some_and(|step| step.class == "collections.deque");
        if is_queue && self.has_class(|class| class.starts_with("_asyncio.")) {
            "Tasks pile up that wait for something that does not come. Give the wait a timeout, or cancel them."
                .to_owned()
        } else if is_queue {
            "It is filled faster than it is emptied. Give it a bound or a lower one, as with Queue(maxsize=…) or \
             deque(maxlen=…), or slow down what fills it."
                .to_owned()
        } else if self.is_own && last.is_some_and(|step| step.length.is_some()) {
            format!("Remove entries from {name} when they are no longer needed, give it a bound, or keep less in each.")
        } else if self.is_own && self.path.is_empty() {
            "A global lives until the job ends. Delete each with del when it is no longer needed, or do the work in functions.".to_owned()
        } else if self.is_own {
            format!("Replace or clear {name} when its contents are no longer needed.")
        } else if last.is_some() || self.name == INTERPRETER {
            "That is a library's own state. Look for its call to close, remove or clear, or reuse one object instead of making \
             a new one each time.".to_owned()
        } else {
            "Free or remove the blocks when they are no longer needed, or give their container a bound.".to_owned()
        }
    }
}

/// `None` if neither the holder nor a known library says anything. `is_growing` is false for memory that is only large.
pub fn choose(held: Option<&Held>, lines: &[Line], is_growing: bool) -> Option<Advice> {
    /// A line that explains less of a finding does not speak for it.
    const LEAST_SHARE: f64 = 0.15;
    let mut remedies =
        lines.iter().filter(|line| line.share >= LEAST_SHARE).filter_map(|line| Some((line.remedy?, line.share)));
    let remedy = remedies.find(|(remedy, _)| is_growing || remedy.shrinks_peak);
    let remedy = remedy.map(|(remedy, share)| Advice {
        text: remedy.advice.to_owned(),
        is_bounded: remedy.is_bounded && share >= 0.5,
    });
    let Some(Held { holder, share }) = held else { return remedy };
    // A library is not to blame for what the user's own list keeps.
    let is_users_container = holder.is_own && matches!(&holder.path[..], [only] if only.length.is_some());
    let general = || is_growing.then(|| Advice { text: holder.general_advice(), is_bounded: false });
    let specific =
        holder.specific_advice().map(|advice| Advice { is_bounded: advice.is_bounded && *share >= 0.5, ..advice });
    specific.or(remedy.filter(|_| !is_users_container)).or_else(general)
}
