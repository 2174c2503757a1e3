//! How `kubectl node-health` asks an agent: by annotations on the agent's Node.
//!
//! The plugin sets `request.<id>`. The agent replaces that with `reply`, and then removes the reply;
//! the plugin reads it from a watch. So it needs no pod, kubelet or port on the node.
//!
//! A reply may quote a CNI plugin or the kernel log, which other readers of the Node must not see. So
//! it is encrypted to a key that the plugin makes for one command. These annotations are internal.

use anyhow::{Context, Result, anyhow, ensure};
use base64::{Engine, prelude::BASE64_STANDARD};
use crypto_box::{PublicKey, SecretKey, aead::OsRng};
use jiff::Timestamp;
use miniz_oxide::{deflate::compress_to_vec, inflate::decompress_to_vec_with_limit};
use serde::{Deserialize, Serialize};

use crate::summary::{parse_versioned, to_json};

/// The start of a request's name, after the prefix.
pub const REQUEST: &str = "request.";

/// The annotation's name, after the prefix.
pub const REPLY: &str = "reply";

/// An annotation that operators also set by hand, after the prefix.
pub const SILENCE_UNTIL: &str = "silence-until";

/// The refusal of a `clear`. Among many nodes, some will not have the alert.
/// The plugin knows it by this text, so that cannot change.
pub const NO_SUCH_ALERT: &str = "no such alert stands";

const VERSION: u32 = 1;

/// All annotations of a Node must fit in 256 KiB. A full history takes about 20 KiB.
const MAX_SEALED_BYTES: usize = 96 * 1024;
const MAX_PLAIN_BYTES: usize = 8 * 1024 * 1024;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Question {
    Explain {
        alert: Option<String>,
    },
    History {
        json: bool,
    },
    Ticket,
    /// The annotation `silence-until` has changed. It takes the place of a silence that was set on the node.
    Silence,
    Clear {
        id: String,
        target: Option<String>,
    },
    /// One that only a later release knows.
    #[serde(untagged)]
    Unknown(serde_json::Value),
}

/// The text to print, or why the agent has refused.
pub type Answer = Result<String, String>;

#[derive(Debug, Serialize, Deserialize)]
pub struct Request {
    version: u32,
    /// The public key for the reply.
    key: String,
    /// By the clock of the plugin's machine.
    pub at: Timestamp,
    pub question: Question,
}

impl Request {
    pub fn parse(text: &str) -> Option<Self> {
        parse_versioned(text, VERSION).ok()
    }

    /// The value of the annotation `reply`. `None` if the request's key is none.
    pub fn reply(&self, answer: &Answer) -> Option<String> {
        let key = PublicKey::from_slice(&BASE64_STANDARD.decode(&self.key).ok()?).ok()?;
        let pack = |answer: &Answer| compress_to_vec(to_json(answer).as_bytes(), 6);
        let mut packed = pack(answer);
        if packed.len() > MAX_SEALED_BYTES {
            let why = "the answer is too long for the Node; name one alert, or ask on the node";
            packed = pack(&Err(why.into()));
        }
        Some(BASE64_STANDARD.encode(key.seal(&mut OsRng, &packed).ok()?))
    }
}

/// The plugin's side. Only it can read the replies to its requests.
pub struct Asker(SecretKey);

impl Default for Asker {
    fn default() -> Self {
        Self(SecretKey::generate(&mut OsRng))
    }
}

impl Asker {
    /// The name of its annotation, after the prefix. Two people may ask one agent at once.
    pub fn annotation(&self) -> String {
        let key = self.0.public_key();
        let id = key.as_bytes().iter().take(8).map(|it| format!("{it:02x}"));
        format!("{REQUEST}{}", id.collect::<String>())
    }

    pub fn request(&self, question: Question) -> String {
        to_json(&Request {
            version: VERSION,
            key: BASE64_STANDARD.encode(self.0.public_key().as_bytes()),
            at: Timestamp::now(),
            question,
        })
    }

    /// It fails for a reply to someone else.
    pub fn open(&self, reply: &str) -> Result<Answer> {
        ensure!(reply.len() <= 2 * MAX_SEALED_BYTES, "the reply is too long");
        let packed = self.0.unseal(&BASE64_STANDARD.decode(reply)?);
        let packed = packed.map_err(|_| anyhow!("the reply is for another key"))?;
        let json = decompress_to_vec_with_limit(&packed, MAX_PLAIN_BYTES).ok();
        Ok(serde_json::from_slice(
            &json.context("the reply is damaged")?,
        )?)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_asker_can_read_a_reply() {
        let asker = Asker::default();
        let request = Request::parse(&asker.request(Question::Ticket)).unwrap();
        assert_eq!(request.question, Question::Ticket);
        let reply = request.reply(&Ok("secret".into())).unwrap();
        assert_eq!(asker.open(&reply).unwrap(), Ok("secret".into()));
        assert!(Asker::default().open(&reply).is_err());
    }

    #[test]
    fn an_answer_that_cannot_fit_becomes_a_refusal() {
        let asker = Asker::default();
        let request = Request::parse(&asker.request(Question::Ticket)).unwrap();
        let noise = (0..30_000_u64).map(|it| it.wrapping_mul(0x9e37_79b9_7f4a_7c15).to_string());
        let reply = request.reply(&Ok(noise.collect())).unwrap();
        assert!(
            asker
                .open(&reply)
                .unwrap()
                .unwrap_err()
                .contains("too long")
        );
    }

    #[test]
    fn the_question_of_a_later_plugin_can_be_read_and_refused() {
        let request =
            r#"{"version": 1, "key": "", "at": "2030-01-01T00:00:00Z", "question": {"later": {}}}"#;
        let request = Request::parse(request).unwrap();
        assert!(matches!(request.question, Question::Unknown(_)));
        assert_eq!(request.reply(&Ok(String::new())), None);
    }
}
