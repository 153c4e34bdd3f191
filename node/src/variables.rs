//! A guest's variables, and which of them may be published with its disk.

use std::collections::BTreeMap;

pub(crate) type Environment = BTreeMap<String, String>;

#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct Variables {
    /// What its commands get.
    pub(crate) all: Environment,
    /// What its image and its builds set, before any create's `envVars` were laid over that.
    pub(crate) of_image: Environment,
}

impl Variables {
    pub(crate) fn of_image(env: Environment) -> Self {
        Self { all: env.clone(), of_image: env }
    }

    /// After a build that began with these and ended with `all`. What it changed is its own.
    pub(crate) fn built_upon(&self, all: Environment) -> Self {
        let published = all.iter().filter_map(|(name, value)| {
            let value = if self.all.get(name) == Some(value) { self.of_image.get(name)? } else { value };
            Some((name.clone(), value.clone()))
        });
        Self { of_image: published.collect(), all }
    }
}

#[cfg(test)]
pub(crate) fn environment(pairs: &str) -> Environment {
    let pairs = pairs.split_whitespace().filter_map(|pair| pair.split_once('='));
    pairs.map(|(name, value)| (name.into(), value.into())).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn build_from_a_sandboxs_snapshot_publishes_its_own_variables_and_not_the_sandboxs() {
        let mut origin = Variables::of_image(environment("KEPT=image HIDDEN=image"));
        origin.all.extend(environment("HIDDEN=secret TOKEN=secret SET=secret"));
        let result =
            origin.built_upon(environment("KEPT=image HIDDEN=secret TOKEN=secret SET=build NEW=build"));
        assert_eq!(result.of_image, environment("KEPT=image HIDDEN=image SET=build NEW=build"));
    }
}
