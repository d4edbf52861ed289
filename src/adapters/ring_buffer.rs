//! A growable ring of bytes that lends out its regions, for use outside the driver's mutex.

use std::collections::VecDeque;
use std::io::IoSlice;

use bytes::BytesMut;
use smallvec::SmallVec;

const DEFAULT_CAPACITY: usize = 512 << 10;
pub(super) const INITIAL_LEN: usize = 8 << 10;
const GROWTH_FACTOR: usize = 4;
/// A loan is at most this fraction of the capacity, so that both sides can work at the same time.
const LOANS_PER_CAPACITY: usize = 4;
const MIN_LOAN_LEN: usize = 4 << 10;
const MAX_LOAN_LEN: usize = 128 << 10;

/// A filled region on loan, of which a prefix has been consumed.
#[derive(Default)]
pub(super) struct Chunk {
    region: BytesMut,
    consumed_len: usize,
}

impl Chunk {
    #[inline]
    pub(super) fn unconsumed(&self) -> &[u8] {
        &self.region[self.consumed_len..]
    }

    #[inline]
    pub(super) fn consume(&mut self, len: usize) {
        self.consumed_len += len.min(self.unconsumed().len());
    }
}

/// Consecutive chunks on loan, oldest first.
pub(super) struct Chunks(SmallVec<Chunk, 4>);

impl Chunks {
    pub(super) fn to_io_slices(&self) -> SmallVec<IoSlice<'_>, 4> {
        self.0.iter().map(|chunk| IoSlice::new(chunk.unconsumed())).collect()
    }

    pub(super) fn consume(&mut self, mut len: usize) {
        for chunk in &mut self.0 {
            let chunk_len = len.min(chunk.unconsumed().len());
            chunk.consume(chunk_len);
            len -= chunk_len;
        }
    }
}

/// A region moves from `free` to `filled` and back, in order. Each has at most one loan at a time.
pub(super) struct RingBuffer {
    free: Regions,
    filled: Regions,
    /// The region that `write` appends to. Its data follows that of `filled`.
    staged: BytesMut,
    /// The bytes that are staged, in `filled` or in the chunk on loan.
    len: usize,
    allocated_len: usize,
    capacity: usize,
}

impl RingBuffer {
    pub(super) fn new() -> Self {
        let (free, filled, staged) = Default::default();
        Self { free, filled, staged, len: 0, allocated_len: 0, capacity: DEFAULT_CAPACITY }
    }

    pub(super) fn set_capacity(&mut self, capacity: usize) {
        self.capacity = capacity.max(1);
    }

    #[inline]
    pub(super) fn len(&self) -> usize {
        self.len
    }

    #[inline]
    pub(super) fn is_full(&self) -> bool {
        self.len >= self.capacity
    }

    pub(super) fn is_at_most_half_full(&self) -> bool {
        self.len <= self.capacity / 2
    }

    /// Lends a region of 1 to `max_len` bytes to fill, unless the buffer is full.
    pub(super) fn borrow_free(&mut self, max_len: usize) -> Option<BytesMut> {
        if self.is_full() {
            return None;
        }
        debug_assert_eq!(self.staged.capacity(), 0);
        if self.free.0.is_empty() {
            let region = BytesMut::zeroed(self.grow());
            self.free.push_back(region);
        }
        self.free.pop_front(max_len.min(self.get_max_loan_len()).min(self.capacity - self.len))
    }

    /// Ends the loan of `region`, whose first `filled_len` bytes are now data.
    pub(super) fn return_free(&mut self, mut region: BytesMut, filled_len: usize) {
        if filled_len < region.len() {
            self.free.push_front(region.split_off(filled_len));
        }
        self.filled.push_back(region);
        self.len += filled_len;
    }

    /// Appends as much of `bytes` as fits, and returns that length.
    #[inline]
    pub(super) fn write(&mut self, bytes: &[u8]) -> usize {
        let mut rest = bytes;
        while !rest.is_empty() && !self.is_full() {
            if self.staged.len() == self.staged.capacity() {
                self.stage_next_region();
            }
            let spare_len = self.staged.capacity() - self.staged.len();
            let len = rest.len().min(spare_len).min(self.capacity - self.len);
            self.staged.extend_from_slice(&rest[..len]);
            (self.len, rest) = (self.len + len, &rest[len..]);
        }
        bytes.len() - rest.len()
    }

    /// Lends the oldest bytes, which count towards `len` until they are returned as consumed.
    pub(super) fn borrow_filled(&mut self) -> Option<Chunk> {
        self.borrow_chunk(self.get_max_loan_len())
    }

    fn borrow_chunk(&mut self, max_len: usize) -> Option<Chunk> {
        self.commit_staged();
        Some(Chunk { region: self.filled.pop_front(max_len)?, consumed_len: 0 })
    }

    /// Ends the loan of `chunk`. The bytes that were not consumed are the oldest again.
    pub(super) fn return_filled(&mut self, Chunk { mut region, consumed_len }: Chunk) {
        if consumed_len < region.len() {
            self.filled.push_front(region.split_off(consumed_len));
        }
        self.free.push_back(region);
        self.len -= consumed_len;
    }

    /// As [`borrow_filled`](Self::borrow_filled), for a vectored write of twice the length. The worker
    /// wakes a waiting producer after each write, so this halves the wake-ups.
    pub(super) fn borrow_filled_chunks(&mut self) -> Option<Chunks> {
        let (mut chunks, mut remaining_len) = (SmallVec::new(), 2 * self.get_max_loan_len());
        while remaining_len > 0
            && let Some(chunk) = self.borrow_chunk(remaining_len)
        {
            remaining_len -= chunk.region.len();
            chunks.push(chunk);
        }
        (!chunks.is_empty()).then_some(Chunks(chunks))
    }

    pub(super) fn return_filled_chunks(&mut self, Chunks(mut chunks): Chunks) {
        // Consumed regions go to the back of `free`, and the others to the front of `filled`.
        let consumed_count = chunks.partition_point(|chunk| chunk.unconsumed().is_empty());
        chunks[consumed_count..].reverse();
        chunks.into_iter().for_each(|chunk| self.return_filled(chunk));
    }

    /// Discards the data. A chunk on loan must not be returned afterwards.
    pub(super) fn clear(&mut self) {
        self.filled.0.drain(..).for_each(|region| self.free.push_back(region));
        self.staged.clear();
        self.len = 0;
    }

    /// Frees the unused memory on this thread, which is likely to allocate the next buffer. Nothing
    /// may be written or borrowed for filling afterwards.
    pub(super) fn drop_free_regions(&mut self) {
        self.commit_staged();
        (self.free, self.staged) = Default::default();
    }

    /// Copies the data, none of which may be staged or on loan.
    pub(super) fn to_vec(&self) -> Vec<u8> {
        self.filled.0.iter().map(|region| &region[..]).collect::<Vec<_>>().concat()
    }

    fn stage_next_region(&mut self) {
        self.commit_staged();
        let region = self.free.0.pop_front();
        self.staged = region.unwrap_or_else(|| BytesMut::with_capacity(self.grow()));
        self.staged.clear();
    }

    fn commit_staged(&mut self) {
        if !self.staged.is_empty() {
            self.filled.push_back(self.staged.split());
        }
    }

    fn get_max_loan_len(&self) -> usize {
        (self.capacity / LOANS_PER_CAPACITY).clamp(MIN_LOAN_LEN, MAX_LOAN_LEN)
    }

    /// Returns the length of the region to allocate. No allocated byte may be free.
    fn grow(&mut self) -> usize {
        let len =
            self.allocated_len.saturating_mul(GROWTH_FACTOR - 1).clamp(INITIAL_LEN, MAX_LOAN_LEN);
        let len = len.min(self.capacity - self.allocated_len);
        self.allocated_len += len;
        len
    }
}

/// Non-empty regions. Neighbours that are adjacent in memory are merged.
#[derive(Default)]
struct Regions(VecDeque<BytesMut>);

impl Regions {
    fn pop_front(&mut self, max_len: usize) -> Option<BytesMut> {
        let front = self.0.front_mut()?;
        if front.len() > max_len { Some(front.split_to(max_len)) } else { self.0.pop_front() }
    }

    fn push_back(&mut self, region: BytesMut) {
        let unmerged = match self.0.back_mut() {
            Some(back) => back.try_unsplit(region).err(),
            None => Some(region),
        };
        self.0.extend(unmerged.filter(|region| !region.is_empty()));
    }

    fn push_front(&mut self, mut region: BytesMut) {
        if let Some(front) = self.0.pop_front()
            && let Err(front) = region.try_unsplit(front)
        {
            self.0.push_front(front);
        }
        self.0.push_front(region);
    }
}
