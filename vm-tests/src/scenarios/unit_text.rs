//! Any text survives the unit writer, as systemd reads it back.

use anyhow::{Result, ensure};
use fastrand::Rng;
use serde_json::json;

use crate::lab::Lab;

const HOOKS: usize = 12;
const ARGUMENTS: usize = 100;
/// Its name needs quoting too.
const PROGRAM: &str = "/opt/my $A 100%n;é";
const RECORD: &str = "#!/bin/sh\nprintf '%s\\0' \"$A\" \"$B\" \"$@\" >\"/root/$1\"\n";

/// What means something to systemd or to a shell. A variable is one line, so it gets only these.
const PIECES: [&str; 30] = [
    " ", "\t", "\"", "'", "`", "\\", "\\n", "\\x41", "$", "$$", "$A", "${A}", "%", "%%", "%n", ";",
    "#", "=", "-", "@", "!", "*", "~", "[Unit]", "a", "é", "\u{a0}", "\u{2028}", "\u{feff}", "🙂",
];
const CONTROLS: [&str; 10] = [
    "\n",
    "\r",
    "\\\n",
    "\x01",
    "\x1b",
    "\x7f",
    "\u{85}",
    "\u{fdd0}",
    "\u{ffff}",
    "\u{10fffe}",
];

fn text(random: &mut Rng, pieces: &[&str], most: usize) -> String {
    let length = random.usize(..=most);
    String::from_iter((0..length).map(|_| pieces[random.usize(..pieces.len())]))
}

pub fn run(lab: &Lab) -> Result<()> {
    let (guest, random) = (lab.boot("host")?, &mut Rng::with_seed(1));
    let anything = [&PIECES[..], &CONTROLS].concat();
    let (mut hooks, mut expected) = (Vec::new(), Vec::new());
    for index in 0..HOOKS {
        let name = format!("hook{index}");
        let [a, b] = [2, 40].map(|most| text(random, &PIECES, most));
        let mut command = vec![PROGRAM.into(), name.clone()];
        command.extend((0..ARGUMENTS).map(|_| text(random, &anything, 5)));
        hooks.push(json!({"name": name, "command": command, "environment": {"A": a, "B": b}}));
        expected.push((name, [&[a, b], &command[1..]].concat()));
    }
    lab.step("hooks with random arguments and variables run", || {
        let program = json!({"path": PROGRAM, "content": RECORD, "mode": "0755"});
        guest.apply(&json!({"files": [program], "hooks": hooks}))
    })?;
    lab.step("each got exactly the text of its config", || {
        for (name, words) in &expected {
            let recorded = guest.read(&format!("/root/{name}"))?;
            let got = Vec::from_iter(recorded.split_terminator('\0'));
            let wrong = got.iter().zip(words).find(|(got, given)| got != given);
            ensure!(got == *words, "{name} got other text: {wrong:?}");
        }
        Ok(())
    })
}
