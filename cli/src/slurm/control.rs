//! What is asked of SLURM, through its own commands.

use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};

/// A job that has been given nodes.
#[derive(Debug, PartialEq, Eq)]
pub struct Job {
    /// Each license's name, and how many of it.
    pub licenses: Vec<(String, usize)>,
    /// As SLURM abbreviates them.
    nodes: String,
}

fn ask(program: &str, arguments: &[&str]) -> Result<String> {
    let mut command = Command::new(program);
    let output = command.args(arguments).stdin(Stdio::null()).output();
    let output = output.with_context(|| format!("cannot run SLURM's {program}: put it on PATH"))?;
    let [stdout, stderr] = [&output.stdout, &output.stderr].map(|it| String::from_utf8_lossy(it));
    ensure!(
        output.status.success(),
        "`{program} {}` failed: {}",
        arguments.join(" "),
        [stderr.trim(), stdout.trim()].join(" ").trim()
    );
    Ok(stdout.into_owned())
}

/// Runs `scontrol`.
pub fn control(arguments: &[&str]) -> Result<String> {
    ask("scontrol", arguments)
}

/// The value of a field in a line of `scontrol --oneliner show`.
pub fn field<'a>(line: &'a str, name: &str) -> Option<&'a str> {
    let mut words = line.split_whitespace();
    words.find_map(|word| word.strip_prefix(name)?.strip_prefix('='))
}

impl Job {
    /// The job with this id, unless it is over.
    pub fn find(id: u32) -> Result<Option<Self>> {
        let jobs = format!("--jobs={id}");
        match ask(
            "squeue",
            &["--noheader", "--all", "--format=%A %W %N", &jobs],
        ) {
            Ok(lines) => Ok(lines.lines().find_map(|line| Self::parse(id, line))),
            Err(error) if error.to_string().contains("Invalid job id") => Ok(None),
            Err(error) => Err(error),
        }
    }

    /// The id of an array's last job also selects the others.
    fn parse(id: u32, line: &str) -> Option<Self> {
        let mut words = line.split(' ');
        let (own, licenses, nodes) = (words.next()?, words.next()?, words.next()?);
        let license = |text: &str| match text.split_once([':', '*', '=']) {
            Some((name, count)) => Some((name.to_owned(), count.parse().ok()?)),
            None => Some((text.to_owned(), 1)),
        };
        (own.parse() == Ok(id) && !nodes.is_empty()).then(|| Self {
            licenses: licenses.split([',', ';']).filter_map(license).collect(),
            nodes: nodes.to_owned(),
        })
    }

    /// How many of the job's GPUs go to one of its nodes.
    pub fn part_of(&self, node: &str, gpus: usize) -> Result<usize> {
        if self.nodes == node {
            return Ok(gpus);
        }
        let names = control(&["show", "hostnames", &self.nodes])?;
        let rank = names.lines().position(|name| name == node);
        let rank = rank.with_context(|| format!("the job is on {}, not {node}", self.nodes))?;
        Ok(deal(gpus, names.lines().count(), rank))
    }
}

fn deal(gpus: usize, nodes: usize, rank: usize) -> usize {
    gpus / nodes + usize::from(rank < gpus % nodes)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn licenses_are_read_in_each_spelling_and_only_from_the_job_itself() {
        let job = Job::parse(7, "7 margay:2,h100,old*3 n[1-2]").unwrap();
        let all = [("margay", 2), ("h100", 1), ("old", 3)];
        assert_eq!(job.licenses, all.map(|(name, count)| (name.into(), count)));
        assert_eq!(Job::parse(7, "8 margay n1"), None);
        assert_eq!(Job::parse(7, "7 margay "), None);
    }

    #[test]
    fn gpus_are_dealt_evenly_with_the_rest_to_the_first_nodes() {
        assert_eq!([0, 1, 2].map(|rank| deal(5, 3, rank)), [2, 2, 1]);
        assert_eq!([0, 1].map(|rank| deal(1, 2, rank)), [1, 0]);
    }
}
