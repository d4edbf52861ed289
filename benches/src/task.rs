//! The blocking tasks that workloads submit.

use std::fmt;
use std::fs::File;
use std::hint::black_box;
use std::io::Write;
use std::os::unix::fs::FileExt;
use std::sync::LazyLock;
use std::time::{Duration, Instant};

const BLOCK_SIZE: usize = 4096;
const BLOCK_COUNT: u32 = 256;

static CACHED_FILE: LazyLock<File> = LazyLock::new(|| {
    let mut file = tempfile::tempfile().unwrap();
    file.write_all(&vec![1; BLOCK_SIZE * BLOCK_COUNT as usize]).unwrap();
    file
});

#[derive(Clone, Copy, PartialEq)]
pub enum TaskMix {
    Empty,
    Cpu {
        micros: u32,
    },
    Sleep {
        micros: u32,
    },
    /// A 4 KiB `pread` from the page cache.
    Read,
    /// 90% 5 µs of CPU, 9% 300 µs sleeps, 1% 5 ms sleeps.
    Mixed,
    /// 1 µs of CPU, with one 3 ms sleep in 500.
    Rare,
    /// Empty, with one 5 ms sleep in 10.
    Cache,
}

#[derive(Clone, Copy)]
pub enum Task {
    Empty,
    /// A fixed amount of arithmetic, so that a preempted task makes no progress.
    Cpu {
        step_count: u32,
    },
    Sleep {
        micros: u32,
    },
    Read {
        block_index: u32,
    },
}

impl TaskMix {
    /// Returns shuffled tasks in the exact proportions of the mix, for workloads to cycle through.
    pub fn build_tasks(self, seed: u64, steps_per_microsecond: u32) -> Vec<Task> {
        let cpu = |micros| Task::Cpu { step_count: micros * steps_per_microsecond };
        let sleep = |micros| Task::Sleep { micros };
        let counts = match self {
            Self::Empty => vec![(Task::Empty, 1)],
            Self::Cpu { micros } => vec![(cpu(micros), 1)],
            Self::Sleep { micros } => vec![(sleep(micros), 1)],
            Self::Read => {
                LazyLock::force(&CACHED_FILE);
                (0..BLOCK_COUNT).map(|block_index| (Task::Read { block_index }, 1)).collect()
            }
            Self::Mixed => vec![(cpu(5), 1_800), (sleep(300), 180), (sleep(5_000), 20)],
            Self::Rare => vec![(cpu(1), 1_996), (sleep(3_000), 4)],
            Self::Cache => vec![(Task::Empty, 1_800), (sleep(5_000), 200)],
        };
        let mut tasks: Vec<_> =
            counts.into_iter().flat_map(|(task, count)| std::iter::repeat_n(task, count)).collect();
        fastrand::Rng::with_seed(seed).shuffle(&mut tasks);
        tasks
    }
}

impl fmt::Display for TaskMix {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Empty => write!(formatter, "empty"),
            Self::Cpu { micros } => write!(formatter, "cpu-{micros}us"),
            Self::Sleep { micros } => write!(formatter, "sleep-{micros}us"),
            Self::Read => write!(formatter, "read"),
            Self::Mixed => write!(formatter, "mixed"),
            Self::Rare => write!(formatter, "rare"),
            Self::Cache => write!(formatter, "cache"),
        }
    }
}

impl Task {
    /// Runs the task and returns its run time in nanoseconds. An empty task reads no clock.
    #[inline]
    pub fn run(self) -> u64 {
        match self {
            Self::Empty => 0,
            Self::Cpu { step_count } => measure_nanos(|| compute_steps(step_count)),
            Self::Sleep { micros } => {
                measure_nanos(|| std::thread::sleep(Duration::from_micros(micros.into())))
            }
            Self::Read { block_index } => measure_nanos(|| read_block(block_index)),
        }
    }
}

#[inline(never)]
fn measure_nanos(function: impl FnOnce()) -> u64 {
    let start = Instant::now();
    function();
    start.elapsed().as_nanos() as u64
}

fn compute_steps(step_count: u32) {
    let mix_step =
        |state: u64, step: u64| (state ^ step).wrapping_mul(0x9E37_79B9_7F4A_7C15).rotate_left(9);
    black_box((0..u64::from(black_box(step_count))).fold(1, mix_step));
}

fn read_block(block_index: u32) {
    let mut block = [0; BLOCK_SIZE];
    CACHED_FILE.read_exact_at(&mut block, u64::from(block_index) * BLOCK_SIZE as u64).unwrap();
}

/// Returns the steps of a CPU task that take one microsecond on an idle CPU.
pub fn calibrate_cpu() -> u32 {
    const STEP_COUNT: u32 = 500_000;
    let min_nanos = (0..20).map(|_| Task::Cpu { step_count: STEP_COUNT }.run()).min().unwrap();
    (u64::from(STEP_COUNT) * 1_000 / min_nanos) as u32
}
