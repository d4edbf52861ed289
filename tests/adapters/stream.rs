//! What is specific to `BlockingStream`.

use std::iter;
use std::rc::Rc;

use futures::stream::FusedStream;
use futures::{StreamExt, TryStreamExt};

use crate::common::*;
use crate::mock::*;

#[test]
fn items_keep_their_order_at_any_capacity() {
    let pool = build_fixed_pool(2);
    for (capacity, len) in [(0, 300), (2, 300), (33, 5000), (usize::MAX, 5000), (8, 0)] {
        let items: Vec<_> = block_on(pool.stream(0..len).capacity(capacity).try_collect()).unwrap();
        assert_eq!(items, Vec::from_iter(0..len));
    }
}

#[test]
fn producer_is_never_more_than_the_capacity_ahead() {
    let pool = build_fixed_pool(1);
    for capacity in [Some(1), Some(5), None] {
        let produced = Counter::default();
        let mut stream = pool.stream(iter::repeat_with(produced.make_task()));
        if let Some(capacity) = capacity {
            stream = stream.capacity(capacity);
        }
        let mut max_lead = 0;
        for consumed_count in 0..2000 {
            block_on(stream.next()).unwrap().unwrap();
            wait_until_idle(&pool);
            max_lead = max_lead.max(produced.get() - consumed_count);
        }
        assert_eq!(max_lead, capacity.unwrap_or(1024));
    }
}

#[test]
fn iterator_is_dropped_before_the_end_and_is_not_called_after_it() {
    let (mock, probe) = create_mock([1, 2], |_, index| Ok(usize::from(index != 1)));
    let mut stream = build_fixed_pool(1).stream(mock.into_bytes());
    assert_eq!(block_on(stream.try_next()).unwrap(), Some(1));
    assert!(!stream.is_terminated());
    for _ in 0..2 {
        assert!(block_on(stream.next()).is_none());
        assert!(probe.is_dropped() && stream.is_terminated());
    }
    assert_eq!(probe.count_calls(Call::Read), 2);
}

#[test]
fn panic_payload_reaches_the_consumer() {
    let mut stream = build_fixed_pool(1).stream(iter::once_with(|| std::panic::panic_any(7_u8)));
    let payload = block_on(stream.next()).unwrap().unwrap_err().into_panic();
    assert_eq!(payload.downcast_ref(), Some(&7_u8));
}

#[test]
fn collection_need_not_be_send() {
    struct Range(Rc<u32>);
    impl IntoIterator for Range {
        type Item = u32;
        type IntoIter = std::ops::Range<u32>;

        fn into_iter(self) -> Self::IntoIter {
            0..*self.0
        }
    }
    assert_eq!(block_on(build_fixed_pool(1).stream(Range(Rc::new(3))).count()), 3);
}

#[test]
fn dropping_the_stream_drops_every_buffered_item() {
    let (pool, created, dropped) = (build_fixed_pool(1), Counter::default(), Counter::default());
    let (count_creation, tracker) = (created.make_task(), dropped.clone());
    let mut stream = pool.stream(iter::repeat_with(move || {
        count_creation();
        tracker.track_drop()
    }));
    drop(block_on(stream.next()));
    drop(stream);
    block_on(pool.shutdown());
    assert_eq!(dropped.get(), created.get());
}
