//! Why a reconcile failed, and the deadline that every call has.

use std::time::Duration;

use drover_provider::causes;

use super::{now, outside, since};

pub type Result<T, E = Error> = std::result::Result<T, E>;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// The API server answered, and said no.
    #[error("{}", .0.message)]
    Refused(Box<kube::core::Status>),
    /// Nothing answered, so a write may or may not have landed.
    #[error("{0}")]
    Unanswered(String),
    #[error(transparent)]
    Provider(#[from] drover_provider::Error),
    /// A person must mend something.
    #[error("{0}")]
    Invalid(String),
}

impl From<kube::Error> for Error {
    fn from(error: kube::Error) -> Self {
        match error {
            // What is not an API server's answer may be any server's, and is not for a tenant to read.
            kube::Error::Api(mut status) if status.reason == "Failed to parse error data" => {
                status.message = format!("the server answered with status {}", status.code);
                Self::Refused(status)
            }
            kube::Error::Api(status) => Self::Refused(status),
            other => Self::Unanswered(causes(&other)),
        }
    }
}

impl Error {
    pub fn silent_cluster() -> Self {
        Self::Unanswered("the cluster's API server does not answer".into())
    }

    pub fn code(&self) -> Option<u16> {
        if let Self::Refused(status) = self { Some(status.code) } else { None }
    }

    /// The plan was made from an outdated view, which is routine.
    pub fn is_stale(&self) -> bool {
        matches!(self.code(), Some(404 | 409))
    }

    /// It says nothing about the object, and is not worth a status.
    pub fn passes(&self) -> bool {
        self.is_stale() || self.may_have_landed() || self.code() == Some(429)
    }

    /// An API server has turned the request down, and will again. A webhook that cannot be called shows as a 500.
    pub fn is_refusal(&self) -> bool {
        self.code().is_some_and(|code| code == 500 || !self.passes())
    }

    pub fn may_have_landed(&self) -> bool {
        matches!(self, Self::Unanswered(_)) || self.code().is_some_and(|code| code >= 500)
    }
}

/// `None` if the work takes longer than `limit`.
pub async fn within<T>(limit: Duration, work: impl Future<Output = T>) -> Option<T> {
    tokio::select! {
        biased;
        done = work => Some(done),
        () = async { outside::sleep(limit).await } => None,
    }
}

/// Calls an API server.
pub async fn api<T>(call: impl Future<Output = kube::Result<T>>) -> Result<T> {
    const DEADLINE: Duration = Duration::from_secs(30);
    super::fence::check().map_err(|why| Error::Unanswered(why.into()))?;
    let late = || Error::Unanswered(format!("the API server gave no answer in {DEADLINE:?}"));
    Ok(within(DEADLINE, call).await.ok_or_else(late)??)
}

/// Calls an API server about an object that need not exist.
pub async fn api_opt<T>(call: impl Future<Output = kube::Result<T>>) -> Result<Option<T>> {
    match api(call).await {
        Err(error) if error.code() == Some(404) => Ok(None),
        other => other.map(Some),
    }
}

/// Calls a provider.
pub async fn cloud<T>(
    name: &str,
    call: impl Future<Output = drover_provider::Result<T>>,
) -> drover_provider::Result<T> {
    const DEADLINE: Duration = Duration::from_secs(180);
    super::fence::check().map_err(drover_provider::Error::unavailable)?;
    let late = || drover_provider::Error::unavailable(format!("the provider gave no answer in {DEADLINE:?}"));
    let began = now();
    let answer = within(DEADLINE, call).await.ok_or_else(late).flatten();
    crate::telemetry::METRICS.cloud_call(name, answer.as_ref().err().map(|error| error.code), since(began));
    answer
}
