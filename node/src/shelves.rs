//! The files in which workers keep remote clients' large images, so that each crosses the network once.

use std::collections::VecDeque;
use std::io;
use std::os::fd::OwnedFd;
use std::sync::Arc;

use margay_control::sealed_file;

/// A shelf takes memory only as it fills.
const SHELF_BYTES: u64 = 256 << 20;
const MOST_SHELVES: usize = 8;

/// One for each of the names that connected last, the latest first. Tenants of different names
/// share none, so they cannot tell what each other has loaded.
#[derive(Debug, Default)]
pub struct Shelves(VecDeque<(String, Arc<OwnedFd>)>);

impl Shelves {
    pub fn of(&mut self, name: &str) -> io::Result<Arc<OwnedFd>> {
        let known = self.0.iter().position(|(owner, _)| owner == name);
        let shelf = match known.and_then(|index| self.0.remove(index)) {
            Some((_, shelf)) => shelf,
            None => Arc::new(sealed_file("margay-shelf", SHELF_BYTES)?),
        };
        self.0.truncate(MOST_SHELVES - 1);
        self.0.push_front((name.to_owned(), Arc::clone(&shelf)));
        Ok(shelf)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_keeps_its_own_shelf_until_too_many_others_have_come_since() {
        let mut shelves = Shelves::default();
        let first = shelves.of("first").unwrap();
        for (others, is_kept) in [(MOST_SHELVES - 1, true), (MOST_SHELVES, false)] {
            for other in 0..others {
                assert!(!Arc::ptr_eq(
                    &first,
                    &shelves.of(&other.to_string()).unwrap()
                ));
            }
            assert_eq!(Arc::ptr_eq(&first, &shelves.of("first").unwrap()), is_kept);
        }
    }
}
