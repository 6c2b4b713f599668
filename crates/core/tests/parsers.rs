//! No text makes a parser panic.

use gpulease_core::{DeviceSelector, LeaseId, Memory, Mib, SimulatedCards, parse_duration};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

proptest! {
    #![proptest_config(ProptestConfig { cases: 2000, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn any_text_is_a_value_in_range_or_a_printable_error(text in "[0-9]{0,45}[-.,:x% \x1bé]{0,2}[0-9:]{0,6}[GMTghms%é]{0,2}|.{0,12}") {
        if let Ok(Memory::Mib(size)) = text.parse() {
            prop_assert!(Mib::ZERO < size && size <= Mib::MAX);
        }
        let errors = [
            text.parse::<Memory>().err(),
            text.parse::<DeviceSelector>().err(),
            text.parse::<LeaseId>().err(),
            text.parse::<SimulatedCards>().err(),
            parse_duration(&text).err(),
        ];
        for error in errors.into_iter().flatten() {
            prop_assert!(!error.hint.is_empty() && !(error.cause + &error.hint).contains(char::is_control));
        }
    }
}
