//! Saying no, in the protocol of the request.

use axum::response::{IntoResponse, Response};
use http::{
    HeaderMap, StatusCode,
    header::{CONTENT_TYPE, RETRY_AFTER, WWW_AUTHENTICATE},
};
use tonic::{Code, Status};

use super::{MAX_CONNECTIONS, tcp::MAX_REQUESTS};

pub enum Refusal {
    Token,
    Certificate,
    Connections,
    Requests,
    Late,
    NotFound,
}

impl Refusal {
    pub fn response(self, grpc: bool) -> Response {
        let busy = (StatusCode::SERVICE_UNAVAILABLE, Code::ResourceExhausted);
        let ((status, code), message) = match self {
            Self::Token => (
                (StatusCode::UNAUTHORIZED, Code::Unauthenticated),
                "the bearer token is missing or wrong".to_owned(),
            ),
            Self::Certificate => (
                (StatusCode::FORBIDDEN, Code::Unauthenticated),
                "a client certificate is required".to_owned(),
            ),
            Self::Connections => (
                busy,
                format!("the limit of {MAX_CONNECTIONS} connections is reached; close some"),
            ),
            Self::Requests => (
                busy,
                format!("the limit of {MAX_REQUESTS} requests at once is reached"),
            ),
            Self::NotFound => (
                (StatusCode::NOT_FOUND, Code::Unimplemented),
                "not found".to_owned(),
            ),
            Self::Late => (
                (StatusCode::SERVICE_UNAVAILABLE, Code::DeadlineExceeded),
                "timed out: the request is incomplete, or the agent is stuck".to_owned(),
            ),
        };
        let body = format!("{message}\n");
        match status {
            _ if grpc => Status::new(code, message).into_http(),
            StatusCode::UNAUTHORIZED => {
                (status, [(WWW_AUTHENTICATE, "Bearer")], body).into_response()
            }
            StatusCode::SERVICE_UNAVAILABLE => (status, [(RETRY_AFTER, "1")], body).into_response(),
            _ => (status, body).into_response(),
        }
    }
}

pub fn is_grpc(headers: &HeaderMap) -> bool {
    let kind = headers.get(CONTENT_TYPE);
    kind.is_some_and(|kind| kind.as_bytes().starts_with(b"application/grpc"))
}
