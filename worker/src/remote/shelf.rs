//! The large images that a credential's remote clients have sent, kept for its later clients.
//!
//! The shelf is a file that outlives workers and that those of several VMs can write, so nothing in
//! it is trusted and no lock guards it. An image is believed only if it has the digest that was
//! asked for; a race or a lie makes it miss. Each is enciphered with its own digest, so a worker
//! can read only the images that its client could have sent.

use std::fs::File;
use std::os::unix::fs::FileExt;

use blake3::{Hash, Hasher};
use bytemuck::{Pod, Zeroable};
use margay_wire::messages::SHELVED_IMAGE_LENS;

const ENTRIES: usize = 1024;

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct Entry {
    label: [u8; 32],
    offset: u64,
    len: usize,
}

/// The start of the file. Images follow it in a ring, and the newest overwrite the oldest.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct Index {
    /// How many images have been put here.
    count: usize,
    entries: [Entry; ENTRIES],
}

const FIRST_OFFSET: u64 = size_of::<Index>() as u64;

pub struct Shelf(File);

/// What an image is filed under, from which its digest cannot be learnt.
fn label(digest: Hash) -> [u8; 32] {
    blake3::derive_key("Margay shelf label", digest.as_bytes())
}

/// Enciphers or deciphers. A key is only ever used for the one image that it is the digest of.
fn apply_key(digest: Hash, bytes: &mut [u8]) {
    let (mut stream, mut pad) = (
        Hasher::new_keyed(digest.as_bytes()).finalize_xof(),
        [0; 4096],
    );
    for chunk in bytes.chunks_mut(pad.len()) {
        stream.fill(&mut pad);
        chunk
            .iter_mut()
            .zip(pad)
            .for_each(|(byte, pad)| *byte ^= pad);
    }
}

impl Shelf {
    /// The file's size must be sealed.
    pub fn new(file: File) -> Self {
        Self(file)
    }

    fn index(&self) -> Option<Index> {
        let mut index = Index::zeroed();
        let outcome = self.0.read_exact_at(bytemuck::bytes_of_mut(&mut index), 0);
        outcome.ok().map(|()| index)
    }

    /// The image with this digest, if it is still here.
    pub fn take(&self, digest: Hash) -> Option<Vec<u8>> {
        let label = label(digest);
        let is_it = |entry: &Entry| entry.label == label && SHELVED_IMAGE_LENS.contains(&entry.len);
        let entry = self.index()?.entries.into_iter().find(is_it)?;
        let mut image = vec![0; entry.len];
        self.0.read_exact_at(&mut image, entry.offset).ok()?;
        apply_key(digest, &mut image);
        (blake3::hash(&image) == digest).then_some(image)
    }

    /// Keeps an image if it is large enough to be worth that. A failure only costs a later miss.
    pub fn put(&self, image: &[u8]) {
        if SHELVED_IMAGE_LENS.contains(&image.len()) {
            self.try_put(image);
        }
    }

    fn try_put(&self, image: &[u8]) -> Option<()> {
        let (digest, mut index) = (blake3::hash(image), self.index()?);
        let newest = index.entries[index.count.wrapping_sub(1) % ENTRIES];
        let room = FIRST_OFFSET
            ..=self
                .0
                .metadata()
                .ok()?
                .len()
                .checked_sub(image.len() as u64)?;
        let next = newest.offset.checked_add(newest.len as u64);
        let entry = Entry {
            label: label(digest),
            offset: next
                .filter(|next| room.contains(next))
                .unwrap_or(FIRST_OFFSET),
            len: image.len(),
        };
        // It would not have been sent again if an earlier copy were still good.
        let is_stale = |old: &&mut Entry| old.label == entry.label;
        index
            .entries
            .iter_mut()
            .filter(is_stale)
            .for_each(|old| old.label = [0; 32]);
        index.entries[index.count % ENTRIES] = entry;
        index.count = index.count.wrapping_add(1);
        self.0.write_all_at(bytemuck::bytes_of(&index), 0).ok()?;
        let mut hidden = image.to_vec();
        apply_key(digest, &mut hidden);
        self.0.write_all_at(&hidden, entry.offset).ok()
    }
}

#[cfg(test)]
mod tests {
    use rustix::fs::{MemfdFlags, memfd_create};

    use super::*;

    const LEN: usize = *SHELVED_IMAGE_LENS.start();

    fn shelf_for(images: usize) -> Shelf {
        let file = File::from(memfd_create(c"shelf", MemfdFlags::CLOEXEC).unwrap());
        file.set_len(FIRST_OFFSET + (images * LEN) as u64).unwrap();
        Shelf::new(file)
    }

    fn has(shelf: &Shelf, image: &[u8]) -> bool {
        let taken = shelf.take(blake3::hash(image));
        taken.inspect(|taken| assert!(taken == image)).is_some()
    }

    #[test]
    fn the_newest_images_push_out_the_oldest() {
        let (shelf, images) = (shelf_for(2), [1, 2, 3].map(|byte| vec![byte; LEN]));
        images.iter().for_each(|image| shelf.put(image));
        assert_eq!(
            images.each_ref().map(|image| has(&shelf, image)),
            [false, true, true]
        );
        shelf.put(&images[0]);
        assert_eq!(
            images.each_ref().map(|image| has(&shelf, image)),
            [true, false, true]
        );
    }

    #[test]
    fn another_worker_can_neither_read_an_image_nor_change_it() {
        let (shelf, image) = (shelf_for(2), b"a secret kernel.".repeat(LEN / 16));
        shelf.put(&image);
        let mut stored = vec![0; size_of::<Index>() + LEN];
        shelf.0.read_exact_at(&mut stored, 0).unwrap();
        for secret in [b"secret", &blake3::hash(&image).as_bytes()[..6]] {
            assert!(stored.windows(6).all(|window| window != secret));
        }

        let last = stored.len() - 1;
        shelf.0.write_all_at(&[!stored[last]], last as u64).unwrap();
        assert!(!has(&shelf, &image));
        shelf
            .0
            .write_all_at(&[0xff; size_of::<Index>()], 0)
            .unwrap();
        shelf.put(&image);
        assert!(has(&shelf, &image));
    }
}
