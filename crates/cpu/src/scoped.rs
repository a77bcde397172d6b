//! A thread's setting, for the length of one call.

use std::cell::Cell;
use std::thread::LocalKey;

/// The old value comes back after a panic too.
pub fn with_setting<V: Copy, T>(
    setting: &'static LocalKey<Cell<V>>,
    value: V,
    work: impl FnOnce() -> T,
) -> T {
    struct Restore<V: Copy + 'static>(&'static LocalKey<Cell<V>>, V);

    impl<V: Copy> Drop for Restore<V> {
        fn drop(&mut self) {
            self.0.set(self.1);
        }
    }

    let _restore = Restore(setting, setting.replace(value));
    work()
}
