//! A bounded multi-producer, multi-consumer FIFO: Dmitry Vyukov's array queue, with a closed flag.
//!
//! A thread claims a position by advancing `head` or `tail`. The cell's sequence number then grants it
//! exclusive access to the value. Unlike in crossbeam's `ArrayQueue`, neither `push` nor `pop` waits for
//! a preempted thread.

#![allow(unsafe_code)]

use crossbeam_utils::CachePadded;

use crate::util::sync::atomic::AtomicU64;
use crate::util::sync::atomic::Ordering::{AcqRel, Acquire, Release};
use crate::util::sync::{UnsafeCell, thread};

/// In `tail`: `push` fails.
const CLOSED: u64 = 1 << 63;

struct Cell<T> {
    /// `position` if the cell can be written at that position, `position + 1` if it can be read.
    sequence: AtomicU64,
    value: UnsafeCell<Option<T>>,
}

// SAFETY: `sequence` passes `value` from one thread to the next.
unsafe impl<T: Send> Sync for Cell<T> {}

pub(super) struct Ring<T, const CAPACITY: usize> {
    head: CachePadded<AtomicU64>,
    tail: CachePadded<AtomicU64>,
    cells: Box<[Cell<T>]>,
}

impl<T, const CAPACITY: usize> Ring<T, CAPACITY> {
    pub(super) fn new() -> Self {
        let create_cell =
            |index| Cell { sequence: AtomicU64::new(index), value: UnsafeCell::new(None) };
        let cells = (0..CAPACITY as u64).map(create_cell).collect();
        Self { head: AtomicU64::new(0).into(), tail: AtomicU64::new(0).into(), cells }
    }

    #[inline]
    fn get_cell(&self, position: u64) -> &Cell<T> {
        &self.cells[position as usize % CAPACITY]
    }

    /// Returns `value` if the ring is full or closed.
    #[inline]
    pub(super) fn push(&self, value: T) -> Result<(), T> {
        self.push_if(0, value)
    }

    /// Pushes to a closed ring. Returns `value` if it is full.
    pub(super) fn push_while_closed(&self, value: T) -> Result<(), T> {
        self.push_if(CLOSED, value)
    }

    #[inline]
    fn push_if(&self, closed_flag: u64, value: T) -> Result<(), T> {
        loop {
            let tail = self.tail.load(Acquire);
            let position = tail & !CLOSED;
            let cell = self.get_cell(position);
            if tail & CLOSED != closed_flag || cell.sequence.load(Acquire) < position {
                return Err(value);
            }
            if self.tail.compare_exchange(tail, tail + 1, AcqRel, Acquire).is_ok() {
                // SAFETY: the cell is writable at `position`, which only this thread has claimed.
                unsafe { cell.value.with_mut(|stored| *stored = Some(value)) };
                cell.sequence.store(position + 1, Release);
                return Ok(());
            }
        }
    }

    /// Returns `None` if the ring is empty, or the push of its first value has not returned, or
    /// `may_pop` returns `false`. That is called after the push of the value that would be returned.
    #[inline]
    pub(super) fn pop_if(&self, may_pop: impl Fn() -> bool) -> Option<T> {
        loop {
            let head = self.find_readable_head().filter(|_| may_pop())?;
            if self.head.compare_exchange(head, head + 1, AcqRel, Acquire).is_ok() {
                // SAFETY: `head` was readable, and this thread has claimed it.
                return unsafe { self.take_value(head) };
            }
        }
    }

    #[inline]
    pub(super) fn can_pop(&self) -> bool {
        self.find_readable_head().is_some()
    }

    #[inline]
    fn find_readable_head(&self) -> Option<u64> {
        let head = self.head.load(Acquire);
        (self.get_cell(head).sequence.load(Acquire) > head).then_some(head)
    }

    /// # Safety
    ///
    /// The caller has advanced `head` past `position`, and has seen that its cell is readable.
    #[inline]
    unsafe fn take_value(&self, position: u64) -> Option<T> {
        let cell = self.get_cell(position);
        // SAFETY: no other thread can claim this cell until the store below.
        let value = unsafe { cell.value.with_mut(Option::take) };
        cell.sequence.store(position + CAPACITY as u64, Release);
        value
    }

    /// Returns the position after the last value.
    #[inline]
    pub(super) fn close(&self) -> u64 {
        self.tail.fetch_or(CLOSED, AcqRel) & !CLOSED
    }

    pub(super) fn open(&self) {
        self.tail.fetch_and(!CLOSED, AcqRel);
    }

    /// Closes the ring, and removes all its values in one step. Yields the newest first.
    pub(super) fn drain(&self) -> impl Iterator<Item = T> {
        let tail = self.close();
        (self.head.swap(tail, AcqRel)..tail).rev().filter_map(|position| {
            while self.get_cell(position).sequence.load(Acquire) <= position {
                // The pusher was preempted between its two steps.
                thread::yield_now();
            }
            // SAFETY: the swap has claimed `position`, and the loop has seen it readable.
            unsafe { self.take_value(position) }
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn values_keep_their_order_across_wraparound() {
        let ring = Ring::<u32, 2>::new();
        for value in 0..5 {
            assert_eq!([value, value + 1, 9].map(|v| ring.push(v)), [Ok(()), Ok(()), Err(9)]);
            assert_eq!(ring.pop_if(|| false), None);
            assert_eq!(
                [(); 3].map(|()| ring.pop_if(|| true)),
                [Some(value), Some(value + 1), None]
            );
        }
    }

    #[test]
    fn a_drained_ring_rejects_pushes_until_it_is_opened() {
        let ring = Ring::<u32, 4>::new();
        assert_eq!([1, 2].map(|value| ring.push(value)), [Ok(()); 2]);
        assert_eq!(ring.drain().collect::<Vec<_>>(), [2, 1]);
        assert_eq!((ring.push(3), ring.push_while_closed(4)), (Err(3), Ok(())));
        ring.open();
        assert_eq!(ring.push(5), Ok(()));
        assert_eq!([(); 2].map(|()| ring.pop_if(|| true)), [Some(4), Some(5)]);
    }
}
