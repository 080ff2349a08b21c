//! The words, numbers and signs of one line.

/// What is wrong with a table.
pub type Fault = String;

/// The part of a line that has not been parsed.
#[derive(Clone, Copy)]
pub struct Tokens<'a>(pub &'a [&'a str]);

/// Cuts a line into tokens.
pub fn split(line: &str) -> Vec<&str> {
    let is_word = |letter: char| letter.is_ascii_alphanumeric() || letter == '_';
    let (mut tokens, mut rest) = (Vec::new(), line.trim_start());
    while let Some(first) = rest.chars().next() {
        let len = match rest.get(..2) {
            Some("==" | "->" | "..") => 2,
            _ if is_word(first) => rest.find(|letter| !is_word(letter)).unwrap_or(rest.len()),
            _ => first.len_utf8(),
        };
        tokens.push(&rest[..len]);
        rest = rest[len..].trim_start();
    }
    tokens
}

impl<'a> Tokens<'a> {
    pub fn peek(&self) -> &'a str {
        self.0.first().copied().unwrap_or_default()
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn take(&mut self) -> Result<&'a str, Fault> {
        let token = self.0.split_off_first().copied();
        token.ok_or_else(|| "it ends too soon".to_owned())
    }

    /// Takes the next token if it is this one.
    pub fn eat(&mut self, token: &str) -> bool {
        self.peek() == token && self.take().is_ok()
    }

    pub fn expect(&mut self, token: &str) -> Result<(), Fault> {
        let found = self.eat(token).then_some(());
        found.ok_or_else(|| format!("`{token}` should come before `{}`", self.peek()))
    }

    pub fn number<T: std::str::FromStr>(&mut self) -> Result<T, Fault> {
        let token = self.take()?;
        token.parse().map_err(|_| format!("`{token}` is no number"))
    }

    /// Takes a list in parentheses, and returns what its commas separate.
    pub fn list(&mut self) -> Result<Vec<Self>, Fault> {
        self.expect("(")?;
        let (mut items, mut start, mut depth) = (Vec::new(), self.0, 0);
        loop {
            match self.take()? {
                "(" => depth += 1,
                ")" if depth > 0 => depth -= 1,
                end @ ("," | ")") if depth == 0 => {
                    let item = Self(&start[..start.len() - self.0.len() - 1]);
                    items.extend((!item.is_empty()).then_some(item));
                    start = self.0;
                    if end == ")" {
                        return Ok(items);
                    }
                }
                _ => {}
            }
        }
    }

    pub fn finish(&self) -> Result<(), Fault> {
        let is_done = self.is_empty().then_some(());
        is_done.ok_or_else(|| format!("`{}` is unexpected", self.peek()))
    }
}
