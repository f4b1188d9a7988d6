//! `controlPlane.rollout`, and the policy of `nodeboot coordinator`: how many nodes may be disrupted at
//! once, and when.

use std::collections::BTreeMap;
use std::fmt;
use std::str::FromStr;
use std::time::{SystemTime, UNIX_EPOCH};

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::node::LabelValue;
use crate::types::{Span, quoted, text_value};

const DAY: u64 = 24 * 3600;
const WEEK: u64 = 7 * DAY;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase", deny_unknown_fields)]
pub struct Rollout {
    /// For all the workers that are in none of `pools`. 1 by default.
    pub max_unavailable: Share,
    /// By the workers' `node.pool`.
    pub pools: BTreeMap<LabelValue, Pool>,
    /// The maintenance window. Rollout slots are granted only while it is open.
    pub window: Option<Window>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase", deny_unknown_fields)]
pub struct Pool {
    pub max_unavailable: Share,
}

/// A number of nodes, or a percentage of their pool.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Share {
    Nodes(usize),
    Percent(u8),
}

text_value!(Share, {"type": ["integer", "string"], "examples": [1, "25%"]});

impl Default for Share {
    fn default() -> Self {
        Self::Nodes(1)
    }
}

impl Share {
    /// A percentage rounds down, but not to nothing.
    pub fn of(self, pool: usize) -> usize {
        match self {
            Self::Nodes(nodes) => nodes,
            Self::Percent(0) => 0,
            Self::Percent(percent) => (pool * usize::from(percent) / 100).max(1),
        }
    }
}

impl FromStr for Share {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let share = match text.strip_suffix('%') {
            Some(number) => (number.parse().ok().filter(|n| *n <= 100)).map(Self::Percent),
            None => text.parse().ok().map(Self::Nodes),
        };
        share.ok_or_else(|| format!("{} is not a number of nodes or a percentage", quoted(text)))
    }
}

impl fmt::Display for Share {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Nodes(nodes) => write!(out, "{nodes}"),
            Self::Percent(percent) => write!(out, "{percent}%"),
        }
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Window {
    /// The days on which it opens. All by default.
    #[serde(default)]
    pub days: Vec<Day>,
    pub start: TimeOfDay,
    pub length: Span,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Day {
    Mon,
    Tue,
    Wed,
    Thu,
    Fri,
    Sat,
    Sun,
}

/// `HH:MM`, in UTC.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct TimeOfDay {
    minutes: u64,
}

text_value!(TimeOfDay, {"type": "string", "examples": ["02:00"]});

impl FromStr for TimeOfDay {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let below = |digits: &str, limit: u64| digits.parse().ok().filter(|n: &u64| *n < limit);
        let parts = text.split_once(':');
        let minutes =
            parts.and_then(|(hour, minute)| Some(below(hour, 24)? * 60 + below(minute, 60)?));
        (minutes.map(|minutes| Self { minutes }))
            .ok_or_else(|| format!("{} is not a time of day, such as `02:00`", quoted(text)))
    }
}

impl fmt::Display for TimeOfDay {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "{:02}:{:02}", self.minutes / 60, self.minutes % 60)
    }
}

impl Window {
    pub fn is_open(&self, now: SystemTime) -> bool {
        // The Unix epoch was a Thursday.
        let since_monday = now.duration_since(UNIX_EPOCH).unwrap_or_default().as_secs() + 3 * DAY;
        let is_listed = |day: &u64| {
            self.days.is_empty() || self.days.iter().any(|listed| *listed as u64 == *day)
        };
        (0..7).filter(is_listed).any(|day| {
            let opens = day * DAY + self.start.minutes * 60;
            (since_monday + WEEK - opens) % WEEK < self.length.0.as_secs()
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_window_lasts_past_midnight_and_into_the_next_week() {
        let window = Window {
            days: vec![Day::Sun],
            start: "23:00".parse().unwrap(),
            length: Span::seconds(2 * 3600),
        };
        for (time, is_open) in [
            ("2026-12-26T23:30:00Z", false),
            ("2026-12-27T22:59:59Z", false),
            ("2026-12-27T23:00:00Z", true),
            ("2026-12-28T00:59:59Z", true),
            ("2026-12-28T01:00:00Z", false),
        ] {
            let now = humantime::parse_rfc3339(time).unwrap();
            assert_eq!(window.is_open(now), is_open, "{time}");
        }
    }

    #[test]
    fn a_percentage_rounds_down_but_lets_one_node_go() {
        let of = |text: &str, pool| text.parse::<Share>().map(|share| share.of(pool)).ok();
        assert_eq!([of("25%", 11), of("25%", 2)], [Some(2), Some(1)]);
        assert_eq!([of("0%", 9), of("3", 9)], [Some(0), Some(3)]);
        assert_eq!([of("101%", 9), of("-1", 9)], [None, None]);
    }
}
