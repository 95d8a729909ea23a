//! Deciding between candidate values, in a way that another run would repeat.

/// The candidate to use, given each pass's logarithmic cost for each, or none if the passes disagree.
///
/// The `usual` one stays if it is within `margin` of the best in most passes. Another replaces it only
/// if it gains twice that in every pass. The gap between the two keeps noise from tipping the choice.
pub fn settle(passes: &[Vec<f64>], usual: usize, margin: f64) -> Option<usize> {
    let is_near_best = |candidate: usize| {
        let is_near =
            |costs: &&Vec<f64>| costs.iter().all(|cost| costs[candidate] <= cost + margin);
        2 * passes.iter().filter(is_near).count() > passes.len()
    };
    if is_near_best(usual) {
        return Some(usual);
    }
    let always_gains = |candidate: usize| {
        passes.iter().all(|costs| costs[candidate] + 2.0 * margin <= costs[usual])
    };
    // Of several that are as good, the smallest change wins.
    (0..passes.first()?.len())
        .filter(|&candidate| always_gains(candidate) && is_near_best(candidate))
        .min_by_key(|candidate| candidate.abs_diff(usual))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn settled(passes: [[f64; 3]; 3]) -> Option<usize> {
        settle(&passes.map(Vec::from), 0, 0.1)
    }

    #[test]
    fn the_usual_value_outlasts_small_gains_and_one_odd_pass() {
        assert_eq!(settled([[1.0, 0.95, 1.2], [1.0, 1.1, 0.92], [1.0, 0.2, 1.0]]), Some(0));
    }

    #[test]
    fn a_clear_gain_in_every_pass_goes_to_the_nearest_value_that_has_it() {
        assert_eq!(settled([[1.0, 0.5, 0.45], [2.0, 1.5, 1.55], [1.0, 0.5, 0.45]]), Some(1));
        assert_eq!(settled([[1.0, 0.7, 0.2]; 3]), Some(2));
    }

    #[test]
    fn passes_that_disagree_and_gains_near_the_margin_settle_nothing() {
        assert_eq!(settled([[1.0, 0.5, 1.5], [1.0, 1.5, 0.5], [1.0, 0.5, 1.5]]), None);
        assert_eq!(settled([[1.0, 0.85, 1.0]; 3]), None);
    }
}
