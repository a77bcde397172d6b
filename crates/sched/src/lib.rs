//! What runs in each step: sequences, their share of the cache, and how their tokens are drawn.
//! No tensor appears here.

mod batch;
mod limits;
mod pool;
mod prefixes;
mod sampling;
mod scheduler;
mod scope;
mod state;
mod steering;

pub use batch::{Batch, Embedded, Id, Slots, Span, Token};
pub use limits::{Limits, PAGE, Window};
pub use sampling::{Sampling, log_sum_exp, most_likely};
pub use scheduler::{Census, Request, Scheduler};
pub use scope::Scope;
pub use steering::{Drawn, Penalties, Steer, Watch, keep_only};
