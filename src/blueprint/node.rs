//! A YAML tree that keeps its order and its comments, and whose leaves may be clusterctl's expressions.

use serde_json::Value;

#[derive(Clone, Debug, Default, PartialEq)]
pub(super) enum Node {
    /// Left out of the map or list that it is put in.
    #[default]
    Absent,
    Bool(bool),
    Number(u64),
    Text(String),
    /// YAML that a template has as it stands. Later lines are indented like the key or dash before it.
    Verbatim(String),
    List(Vec<Node>),
    Map(Vec<(String, Node)>),
    /// A comment above a field or an item.
    Noted(&'static str, Box<Node>),
    /// A field whose key a template has after this text, which clusterctl turns into `#` or nothing.
    Switched(String, Box<Node>),
}

/// A `Node::Map` without the fields that are absent.
macro_rules! map {
    ($($key:literal: $value:expr),* $(,)?) => {
        $crate::blueprint::node::Node::map([$(($key, $crate::blueprint::node::Node::from($value))),*])
    };
}

/// A `Node::List` without the items that are absent. With none left it is absent itself.
macro_rules! list {
    ($($item:expr),* $(,)?) => {
        $crate::blueprint::node::Node::list([$($crate::blueprint::node::Node::from($item)),*])
    };
}

pub(super) use {list, map};

impl Node {
    pub fn map<'a>(fields: impl IntoIterator<Item = (&'a str, Node)>) -> Self {
        let present = fields.into_iter().filter(|(_, value)| *value != Self::Absent);
        Self::Map(present.map(|(key, value)| (key.to_owned(), value)).collect())
    }

    pub fn list(items: impl IntoIterator<Item = impl Into<Node>>) -> Self {
        let items: Vec<_> = items.into_iter().map(Into::into).filter(|item| *item != Self::Absent).collect();
        if items.is_empty() { Self::Absent } else { Self::List(items) }
    }

    pub fn noted(self, comment: &'static str) -> Self {
        if self == Self::Absent { self } else { Self::Noted(comment, Box::new(self)) }
    }

    /// This map's fields, then those of `more`.
    pub fn and(self, more: Node) -> Self {
        match (self, more) {
            (Self::Map(fields), Self::Map(more)) => Self::Map([fields, more].concat()),
            (node, _) => node,
        }
    }

    pub fn to_json(&self) -> Value {
        match self {
            Self::Absent => Value::Null,
            Self::Bool(value) => (*value).into(),
            Self::Number(value) => (*value).into(),
            Self::Text(text) | Self::Verbatim(text) => text.as_str().into(),
            Self::List(items) => items.iter().map(Self::to_json).collect(),
            Self::Map(fields) => fields.iter().map(|(key, value)| (key.as_str(), value.to_json())).collect(),
            Self::Noted(_, node) | Self::Switched(_, node) => node.to_json(),
        }
    }
}

impl From<&Node> for Node {
    fn from(node: &Node) -> Self {
        node.clone()
    }
}

impl From<bool> for Node {
    fn from(value: bool) -> Self {
        Self::Bool(value)
    }
}

impl From<u32> for Node {
    fn from(value: u32) -> Self {
        Self::Number(value.into())
    }
}

impl From<String> for Node {
    fn from(text: String) -> Self {
        Self::Text(text)
    }
}

impl From<&String> for Node {
    fn from(text: &String) -> Self {
        Self::Text(text.clone())
    }
}

impl From<&str> for Node {
    fn from(text: &str) -> Self {
        Self::Text(text.to_owned())
    }
}

impl<T: Into<Node>> From<Option<T>> for Node {
    fn from(value: Option<T>) -> Self {
        value.map_or(Self::Absent, Into::into)
    }
}
