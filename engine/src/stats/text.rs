//! A snapshot as text: for people, and for Prometheus.
//!
//! Every name and label is one of our own, or hexadecimal, so nothing needs escaping.

use std::fmt::{self, Write};

use tickwire_components::counters;

use super::{PeerStats, Stats};

/// One line of a report, without the figures that are zero.
fn line<'a>(
    f: &mut fmt::Formatter<'_>,
    title: &str,
    figures: impl Iterator<Item = (&'a str, u64)>,
) -> fmt::Result {
    let figures: Vec<_> = figures
        .filter(|figure| figure.1 > 0)
        .map(|(name, value)| format!("{name} {value}"))
        .collect();
    if figures.is_empty() { Ok(()) } else { writeln!(f, "  {title}: {}", figures.join(", ")) }
}

impl fmt::Display for Stats {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (systems, ratio) =
            (&self.systems, |count: u64, batches: u64| count as f64 / batches.max(1) as f64);
        writeln!(
            f,
            "tickwire engine {}: {} ticks, {:.1} frames a batch in, {:.1} messages a frame out",
            self.engine,
            systems.ticks,
            ratio(systems.poll.frames, systems.poll.batches),
            ratio(systems.coalesce.messages, systems.coalesce.frames),
        )?;
        for rows in counters::rows(systems).chunk_by(|one, next| one.0 == next.0) {
            line(f, rows[0].0, rows.iter().map(|row| (row.1, row.3)))?;
        }
        line(f, "now", self.usage.rows().into_iter().map(|row| (row.0, row.2)))?;
        for device in &self.devices {
            let figures = device.counters.iter().chain(&device.gauges);
            line(f, device.name, figures.map(|(name, value)| (*name, *value)))?;
        }
        for peer in &self.peers {
            let title =
                format!("peer {} on {}", peer.engine, peer.device.unwrap_or("no device yet"));
            line(f, &title, peer.rows().into_iter().map(|row| (row.0, row.2)))?;
        }
        Ok(())
    }
}

impl Stats {
    /// The snapshot in Prometheus's text format. Every series has the label `engine`.
    pub fn to_prometheus(&self) -> String {
        let mut text = String::new();
        let mut family = |name: &str, help: &str, counter: bool, samples: &[(String, u64)]| {
            let (suffix, kind) = if counter { ("_total", "counter") } else { ("", "gauge") };
            let name = format!("tickwire_{name}{suffix}");
            let _ = writeln!(text, "# HELP {name} {help}\n# TYPE {name} {kind}");
            for (labels, value) in samples {
                let _ = writeln!(text, "{name}{{engine=\"{}\"{labels}}} {value}", self.engine);
            }
        };
        family("ticks", "Ticks run.", true, &[(String::new(), self.systems.ticks)]);
        for (system, name, help, value) in counters::rows(&self.systems) {
            family(&format!("{system}_{name}"), help, true, &[(String::new(), value)]);
        }
        for (name, help, value) in self.usage.rows() {
            family(name, help, false, &[(String::new(), value)]);
        }
        for device in &self.devices {
            let help = format!("A figure of the {} device.", device.name);
            for (figures, counter) in [(&device.counters, true), (&device.gauges, false)] {
                for (name, &value) in figures {
                    let name = format!("{}_{name}", device.name);
                    family(&name, &help, counter, &[(String::new(), value)]);
                }
            }
        }
        let label = |peer: &PeerStats| {
            format!(",peer=\"{}\",device=\"{}\"", peer.engine, peer.device.unwrap_or(""))
        };
        let peers: Vec<_> = self.peers.iter().map(|peer| (label(peer), peer.rows())).collect();
        for (index, (name, help, _)) in
            peers.first().into_iter().flat_map(|peer| &peer.1).enumerate()
        {
            let samples: Vec<_> =
                peers.iter().map(|(labels, rows)| (labels.clone(), rows[index].2)).collect();
            family(&format!("peer_{name}"), help, index < PeerStats::COUNTERS, &samples);
        }
        text
    }
}
