//! Python objects that no root leads to, and which of them are garbage.
//!
//! This is the collector's own test. An object is alive if it has more references than the other such objects account for, or if
//! a live one leads to it. The rest only keep each other.

use super::python::{Link, Object, Objects};
use super::walk::{Stage, Walk};

fn each_unreached<'a>(walk: &mut Walk<'a>, objects: &Objects, mut visit: impl FnMut(&mut Walk<'a>, Object)) {
    for block in walk.blocks.all() {
        walk.tick();
        if walk.is_over() {
            return;
        }
        let object = (!walk.is_marked(block)).then(|| objects.in_block(block)).flatten();
        if let Some(object) =
            object.filter(|object| objects.references(object.address) > 0 && objects.is_tracked(object))
        {
            visit(walk, object);
        }
    }
}

/// Claims for `root` the targets that only garbage leads to.
pub fn explore(walk: &mut Walk, objects: &Objects, root: usize) {
    // By block. Its pages are touched only where there are unreached objects.
    let mut counts = vec![0u8; walk.blocks.all().map(|block| block.number + 1).max().unwrap_or(0)];
    each_unreached(walk, objects, |walk, object| {
        objects.each_link(&object, &mut |link| {
            let Link::Word { value, .. } = link else { return };
            let block = walk.blocks.find(value).filter(|&block| !walk.is_marked(block));
            if let Some(count) = block.and_then(|block| objects.at(value).and(counts.get_mut(block.number))) {
                *count = count.saturating_add(1);
            }
        });
    });
    walk.set_stage(Stage::Survivors);
    each_unreached(walk, objects, |walk, object| {
        let count = counts.get(object.block.number).copied().unwrap_or(0);
        if count < u8::MAX && u32::from(count) < objects.references(object.address) {
            walk.explore_from(root, object.address);
        }
    });
    walk.set_stage(Stage::Blocks);
    // An object that was made after the count has no reference in it.
    each_unreached(walk, objects, |walk, object| {
        if counts.get(object.block.number).is_some_and(|&count| count > 0) {
            walk.explore_from(root, object.address);
        }
    });
}
