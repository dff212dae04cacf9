//! The modules that an interpreter has imported.

use super::objects::{Kind, Objects};

/// `sys.modules` is among this many of the interpreter's first words. Where exactly differs between builds.
const SEARCHED_WORDS: u64 = 4096;
/// Those are early in any dictionary that has them.
const FIRST_ENTRIES: usize = 200;

pub struct Module {
    pub name: String,
    pub file: Option<String>,
    /// The address of its globals.
    pub dict: u64,
}

impl Objects<'_> {
    fn globals_of(&self, module: u64) -> Option<u64> {
        let module = self.at(module).filter(|module| module.class.kind == Kind::Module)?;
        Some(self.dict_at(self.memory.field(module.address, 16))?.address)
    }

    /// The address of the interpreter's own state. Up to 3.10 it is on the heap.
    pub fn interpreter(&self) -> u64 {
        self.memory.field(self.python.main_thread as u64, 16)
    }

    /// In the order of their imports. `None` if the objects are not on the heap, or the interpreter is starting or ending.
    pub fn modules(&self) -> Option<Vec<Module>> {
        let interpreter = self.interpreter();
        let words = (0..SEARCHED_WORDS).map(|index| self.memory.field(interpreter, 8 * index));
        let has_module = |dict: u64, wanted: &str| {
            let entry = self.named_entries(dict).take(FIRST_ENTRIES).find(|(name, _)| name == wanted);
            entry.is_some_and(|(_, slot)| self.globals_of(self.memory.word(slot)).is_some())
        };
        let mut dicts = words.filter_map(|word| self.dict_at(word)).map(|dict| dict.address);
        let all = dicts.find(|&dict| has_module(dict, "sys") && has_module(dict, "builtins"))?;
        let modules = self.named_entries(all).filter_map(|(name, slot)| {
            let dict = self.globals_of(self.memory.word(slot))?;
            let file = self.named_entries(dict).take(16).find(|(name, _)| name == "__file__");
            Some(Module { name, file: file.and_then(|(_, slot)| self.string(self.memory.word(slot))), dict })
        });
        Some(modules.collect())
    }
}
