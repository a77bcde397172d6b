//! What runs in each step: sequences, their pages of the KV cache, and how their tokens are drawn.
//! No tensor appears here.

mod batch;
mod pages;
mod sampling;
mod scheduler;
mod scope;
mod steering;

pub use batch::{Batch, Span, Token};
pub use pages::PAGE;
pub use sampling::{Sampling, log_sum_exp, most_likely};
pub use scheduler::{Census, Id, Limits, Scheduler};
pub use scope::Scope;
pub use steering::{Drawn, Penalties, Steer, Watch, keep_only};
