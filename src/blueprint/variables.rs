//! The variables of the clusterctl templates.

/// Displays and parses as the variable's name, such as `TEMPLATE_VMID`.
#[derive(
    Clone,
    Copy,
    Debug,
    PartialEq,
    Eq,
    PartialOrd,
    Ord,
    strum::Display,
    strum::EnumIter,
    strum::EnumString,
    strum::IntoStaticStr,
)]
#[strum(serialize_all = "SCREAMING_SNAKE_CASE")]
pub(crate) enum Variable {
    Bridge,
    Vlan,
    TemplateVmid,
    VmSshKeys,
}

impl Variable {
    /// Every variable that some flavor reads.
    pub(crate) fn all() -> impl Iterator<Item = Self> {
        <Self as strum::IntoEnumIterator>::iter()
    }

    pub(crate) fn name(self) -> &'static str {
        self.into()
    }

    /// Says why clusterctl would garble `value` or fail on it, in a sentence that names the variable and the mend.
    pub(crate) fn check(self, value: &str) -> Result<(), String> {
        todo!("{value}")
    }
}
