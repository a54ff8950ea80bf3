//! The one way for any thread to stop the node for good.

use std::sync::Arc;

use tokio::sync::SetOnce;

#[derive(Clone, Default)]
pub struct Alarm(Arc<SetOnce<String>>);

impl Alarm {
    /// The first cause is kept. Later ones are usually its consequences.
    pub fn raise(&self, cause: impl ToString) {
        self.0.set(cause.to_string()).ok();
    }

    pub async fn raised(&self) -> &str {
        self.0.wait().await
    }
}
