//! Splits PTX text into words and punctuation.

/// A cursor over PTX text that skips white space and comments.
#[derive(Clone)]
pub(super) struct Tokens<'a> {
    rest: &'a str,
    line: usize,
}

impl<'a> Tokens<'a> {
    pub fn new(text: &'a str) -> Self {
        Tokens { rest: text, line: 1 }
    }

    /// The line of the last token taken.
    pub fn line(&self) -> usize {
        self.line
    }

    pub fn at_end(&self) -> bool {
        self.clone().take().is_err()
    }

    /// Takes a word, dots included, or one punctuation mark.
    pub fn take(&mut self) -> Result<&'a str, String> {
        self.skip_blanks();
        let first = self.rest.chars().next().ok_or("the text ends too early")?;
        let is_word = |c: char| c.is_ascii_alphanumeric() || "_$%.".contains(c);
        let word_len = self.rest.find(|c| !is_word(c)).unwrap_or(self.rest.len());
        Ok(self.advance(word_len.max(first.len_utf8())))
    }

    /// Takes the next token only if it is `token`.
    pub fn accept(&mut self, token: &str) -> bool {
        let mut ahead = self.clone();
        let found = ahead.take() == Ok(token);
        if found {
            *self = ahead;
        }
        found
    }

    pub fn expect(&mut self, token: &str) -> Result<(), String> {
        match self.take()? {
            found if found == token => Ok(()),
            found => Err(format!("expected `{token}`, found `{found}`")),
        }
    }

    /// Takes an integer, in two's complement, if one comes next.
    pub fn accept_integer(&mut self) -> Option<u64> {
        let mut ahead = self.clone();
        let negative = ahead.accept("-");
        let word = ahead.take().ok()?;
        let (digits, radix) = match word.strip_suffix('U').unwrap_or(word) {
            hex if hex.starts_with("0x") || hex.starts_with("0X") => (&hex[2..], 16),
            octal if octal.starts_with('0') => (octal, 8),
            decimal => (decimal, 10),
        };
        let value = u64::from_str_radix(digits, radix).ok()?;
        *self = ahead;
        Some(if negative { value.wrapping_neg() } else { value })
    }

    pub fn integer(&mut self) -> Result<u64, String> {
        match self.accept_integer() {
            Some(value) => Ok(value),
            None => Err(format!("expected an integer, found `{}`", self.take()?)),
        }
    }

    /// Takes one or more items with commas between them, and then the token `end`.
    pub fn list<T>(
        &mut self,
        end: &str,
        mut item: impl FnMut(&mut Self) -> Result<T, String>,
    ) -> Result<Vec<T>, String> {
        let mut items = vec![item(self)?];
        while self.accept(",") {
            items.push(item(self)?);
        }
        self.expect(end)?;
        Ok(items)
    }

    fn skip_blanks(&mut self) {
        loop {
            self.advance(self.rest.len() - self.rest.trim_start().len());
            let end = match self.rest.get(..2) {
                Some("//") => "\n",
                Some("/*") => "*/",
                _ => return,
            };
            let found = self.rest[2..].find(end);
            self.advance(found.map_or(self.rest.len(), |at| 2 + at + end.len()));
        }
    }

    fn advance(&mut self, len: usize) -> &'a str {
        let (taken, rest) = self.rest.split_at(len);
        self.line += taken.matches('\n').count();
        self.rest = rest;
        taken
    }
}
