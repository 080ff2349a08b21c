//! Splits text into tokens, one ahead of the parser.

use super::Literal;
use crate::LoadErrorKind::{Invalid, Limit};
use crate::error::{Checked, Problem};
use crate::limits::MAX_NESTING;

#[derive(Clone, Copy, Debug)]
pub enum Token<'a> {
    /// A name, with any dotted suffixes: `ld.global.f32`, `%tid.x`.
    Word(&'a str),
    /// One dotted word, without its dot.
    Directive(&'a str),
    Number(Literal),
    Text,
    Mark(&'a str),
    End,
}

pub struct Lexer<'a> {
    text: &'a [u8],
    position: usize,
    depth: usize,
    /// The next token.
    pub token: Token<'a>,
    /// The line of the next token.
    pub line: u32,
    /// The line of the token before it.
    previous_line: u32,
}

fn continues_name(byte: u8) -> bool {
    byte.is_ascii_alphanumeric() || matches!(byte, b'_' | b'$')
}

impl<'a> Lexer<'a> {
    pub fn new(text: &'a [u8]) -> Checked<Self> {
        let mut lexer = Self {
            text,
            position: 0,
            depth: 0,
            token: Token::End,
            line: 1,
            previous_line: 1,
        };
        lexer.advance()?;
        Ok(lexer)
    }

    pub fn expected(&self, what: &str) -> Problem {
        let found = match self.token {
            Token::Word(text) | Token::Mark(text) => format!("`{text}`"),
            Token::Directive(name) => format!("`.{name}`"),
            Token::Number(_) => "a number".into(),
            Token::Text => "a string".into(),
            Token::End => "the end of the text".into(),
        };
        // What is missing at the end of a statement is missing from the line before.
        let line = if what == "`;`" {
            self.previous_line
        } else {
            self.line
        };
        Invalid.at(line, format!("expected {what}, found {found}"))
    }

    pub fn at(&self, mark: &str) -> bool {
        matches!(self.token, Token::Mark(found) if found == mark)
    }

    pub fn accept(&mut self, mark: &str) -> Checked<bool> {
        let found = self.at(mark);
        if found {
            self.advance()?;
        }
        Ok(found)
    }

    pub fn expect(&mut self, mark: &str) -> Checked {
        if self.accept(mark)? {
            Ok(())
        } else {
            Err(self.expected(&format!("`{mark}`")))
        }
    }

    pub fn word(&mut self) -> Checked<&'a str> {
        let Token::Word(word) = self.token else {
            return Err(self.expected("a name"));
        };
        self.advance()?;
        Ok(word)
    }

    /// Skips the rest of the current line.
    pub fn skip_line(&mut self) -> Checked {
        self.skip_while(|byte| byte != b'\n');
        self.advance()
    }

    /// Parses something that may hold more of its kind, within the limit on nesting.
    pub fn nested<T>(&mut self, parse: impl FnOnce(&mut Self) -> Checked<T>) -> Checked<T> {
        if self.depth == MAX_NESTING {
            return Err(Limit.at(
                self.line,
                format!("more than {MAX_NESTING} levels of nesting"),
            ));
        }
        self.depth += 1;
        let parsed = parse(self);
        self.depth -= 1;
        parsed
    }

    /// Parses items separated by commas, and then `close`.
    pub fn list<T>(
        &mut self,
        close: &str,
        mut item: impl FnMut(&mut Self) -> Checked<T>,
    ) -> Checked<Vec<T>> {
        let mut items = Vec::new();
        while !self.at(close) {
            if !items.is_empty() && !self.accept(",")? {
                break;
            }
            items.push(self.nested(&mut item)?);
        }
        self.expect(close)?;
        Ok(items)
    }

    pub fn advance(&mut self) -> Checked {
        self.previous_line = self.line;
        self.skip_blanks()?;
        let start = self.position;
        let Some(&first) = self.text.get(start) else {
            self.token = Token::End;
            return Ok(());
        };
        self.position += 1;
        self.token = match first {
            b'0'..=b'9' => self.number(start)?,
            b'.' if self.peek(0).is_ascii_digit() => self.number(start)?,
            b'.' => {
                self.suffix();
                Token::Directive(self.since(start + 1))
            }
            b'"' => self.string()?,
            _ if continues_name(first) || (first == b'%' && continues_name(self.peek(0))) => {
                self.skip_while(continues_name);
                while self.peek(0) == b'.' && continues_name(self.peek(1)) {
                    self.position += 1;
                    self.suffix();
                }
                Token::Word(self.since(start))
            }
            _ if first.is_ascii_punctuation() => {
                let pair = [first, self.peek(0)];
                let pairs = [b"<<", b">>", b"<=", b">=", b"==", b"!=", b"&&", b"||"];
                self.position += usize::from(pairs.contains(&&pair));
                Token::Mark(self.since(start))
            }
            _ => return Err(Invalid.at(self.line, format!("stray byte {first:#04x}"))),
        };
        Ok(())
    }

    fn peek(&self, ahead: usize) -> u8 {
        self.text.get(self.position + ahead).copied().unwrap_or(0)
    }

    /// The text from `start` to here, which the caller has seen to be ASCII.
    fn since(&self, start: usize) -> &'a str {
        str::from_utf8(&self.text[start..self.position]).unwrap_or_default()
    }

    fn skip_while(&mut self, wanted: impl Fn(u8) -> bool) {
        let rest = &self.text[self.position..];
        self.position += rest.iter().take_while(|&&byte| wanted(byte)).count();
    }

    fn suffix(&mut self) {
        self.skip_while(continues_name);
        while self.peek(0) == b':' && self.peek(1) == b':' {
            self.position += 2;
            self.skip_while(continues_name);
        }
    }

    fn skip_blanks(&mut self) -> Checked {
        loop {
            match (self.peek(0), self.peek(1)) {
                (b'/', b'/') => self.skip_while(|byte| byte != b'\n'),
                (b'/', b'*') => self.skip_comment()?,
                (byte, _) if byte.is_ascii_whitespace() => {
                    self.line += u32::from(byte == b'\n');
                    self.position += 1;
                }
                _ => return Ok(()),
            }
        }
    }

    fn skip_comment(&mut self) -> Checked {
        let rest = &self.text[self.position + 2..];
        let length = rest.windows(2).position(|pair| pair == b"*/");
        let length = length.ok_or_else(|| Invalid.at(self.line, "the comment never ends"))?;
        self.line += rest[..length]
            .iter()
            .map(|&byte| u32::from(byte == b'\n'))
            .sum::<u32>();
        self.position += length + 4;
        Ok(())
    }

    fn string(&mut self) -> Checked<Token<'a>> {
        self.skip_while(|byte| byte != b'"' && byte != b'\n');
        if self.peek(0) != b'"' {
            return Err(Invalid.at(self.line, "the string never ends"));
        }
        self.position += 1;
        Ok(Token::Text)
    }

    fn number(&mut self, start: usize) -> Checked<Token<'a>> {
        self.skip_while(|byte| byte.is_ascii_alphanumeric() || byte == b'.');
        let mantissa = self.since(start).strip_suffix(['e', 'E']);
        let decimal = |text: &str| {
            text.bytes()
                .all(|byte| byte.is_ascii_digit() || byte == b'.')
        };
        if mantissa.is_some_and(decimal) && matches!(self.peek(0), b'+' | b'-') {
            self.position += 1;
            self.skip_while(|byte| byte.is_ascii_digit());
        }
        let text = self.since(start);
        let problem = || Invalid.at(self.line, format!("`{text}` is not a number of 64 bits"));
        literal(text).map(Token::Number).ok_or_else(problem)
    }
}

fn literal(text: &str) -> Option<Literal> {
    let integer = |digits: &str, radix| {
        let digits = digits.strip_suffix('U').unwrap_or(digits);
        u64::from_str_radix(digits, radix)
            .ok()
            .map(Literal::Integer)
    };
    let bits = |digits| u64::from_str_radix(digits, 16).ok();
    match text.split_at_checked(2) {
        Some(("0x" | "0X", digits)) => integer(digits, 16),
        Some(("0b" | "0B", digits)) => integer(digits, 2),
        Some(("0f" | "0F", digits)) if digits.len() == 8 => bits(digits).map(Literal::Single),
        Some(("0d" | "0D", digits)) if digits.len() == 16 => bits(digits).map(Literal::Double),
        _ if text.contains(['.', 'e', 'E']) => text
            .parse()
            .ok()
            .map(|value: f64| Literal::Double(value.to_bits())),
        _ => integer(text, if text.starts_with('0') { 8 } else { 10 }),
    }
}
