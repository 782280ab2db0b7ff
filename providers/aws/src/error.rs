//! Turns the SDK's errors into what the caller should do.

use aws_sdk_ec2::error::{ProvideErrorMetadata, SdkError};
use drover_provider::{Error, ErrorCode, causes};

/// The message starts with the cloud's own code.
pub fn typed<E, R>(error: SdkError<E, R>) -> Error
where
    E: ProvideErrorMetadata + std::error::Error + 'static,
    R: std::fmt::Debug + 'static,
{
    match error.code() {
        Some(code) => Error::new(classify(code), format!("{code}: {}", error.message().unwrap_or_default())),
        None => Error::unavailable(causes(&error)),
    }
}

/// Lets an error with one of these codes count as an answer of nothing.
pub fn tolerating<T, E, R>(codes: &[&str], result: Result<T, SdkError<E, R>>) -> Result<Option<T>, SdkError<E, R>>
where
    E: ProvideErrorMetadata,
{
    match result {
        Err(error) if error.code().is_some_and(|code| codes.contains(&code)) => Ok(None),
        other => other.map(Some),
    }
}

/// A code that is not known here may mean anything, so the call may have taken effect.
fn classify(code: &str) -> ErrorCode {
    match code {
        "RequestLimitExceeded" | "Throttling" | "ThrottlingException" => ErrorCode::Throttled,
        "Unsupported" | "SpotMaxPriceTooLow" | "UnfulfillableCapacity" | "VolumeTypeNotAvailableInZone" => {
            ErrorCode::NoCapacity
        }
        _ if code.starts_with("Insufficient") => ErrorCode::NoCapacity,
        "MaxSpotInstanceCountExceeded" => ErrorCode::QuotaExceeded,
        _ if code.ends_with("LimitExceeded") || code.starts_with("TooMany") => ErrorCode::QuotaExceeded,
        "UnauthorizedOperation"
        | "AuthFailure"
        | "AccessDenied"
        | "AccessDeniedException"
        | "InvalidClientTokenId"
        | "ExpiredToken"
        | "RequestExpired"
        | "SignatureDoesNotMatch"
        | "OptInRequired"
        | "PendingVerification"
        | "Blocked"
        | "OperationNotPermitted" => ErrorCode::Unauthorized,
        _ if code.starts_with("InvalidAMI") => ErrorCode::InvalidImage,
        // What was made a moment ago may not be known everywhere yet.
        "InvalidInstanceID.NotFound" | "InvalidGroup.NotFound" | "InvalidTarget" | "InvalidSecurityGroup" => {
            ErrorCode::Unavailable
        }
        "ValidationError" | "MissingParameter" | "UnsupportedOperation" | "VPCIdNotSpecified" => {
            ErrorCode::InvalidRequest
        }
        _ if code.starts_with("Invalid") => ErrorCode::InvalidRequest,
        _ => ErrorCode::Unavailable,
    }
}
