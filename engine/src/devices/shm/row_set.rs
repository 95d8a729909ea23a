//! A set of links that is walked in turn, and that one joins or leaves in constant time.

/// Rows of the table of links.
#[derive(Default)]
pub struct RowSet {
    rows: Vec<usize>,
    /// By row: its index in `rows`, while it is a member.
    places: Vec<Option<u32>>,
    /// The index of the row whose turn is next.
    turn: usize,
}

impl RowSet {
    #[inline]
    pub fn rows(&self) -> &[usize] {
        &self.rows
    }

    /// Adds a row, unless it is a member.
    #[inline]
    pub fn insert(&mut self, row: usize) {
        if row >= self.places.len() {
            self.places.resize(row + 1, None);
        }
        if self.places[row].is_none() {
            self.places[row] = Some(self.rows.len() as u32);
            self.rows.push(row);
        }
    }

    /// Takes a row out, if it is a member. The last row gets its place.
    #[inline]
    pub fn remove(&mut self, row: usize) {
        let Some(place) = self.places.get_mut(row).and_then(Option::take) else { return };
        self.rows.swap_remove(place as usize);
        if let Some(&moved) = self.rows.get(place as usize) {
            self.places[moved] = Some(place);
        }
        // A row that leaves in its turn must not cost its successor one.
        if self.turn == place as usize + 1 {
            self.turn -= 1;
        }
    }

    /// The row whose turn it is. The set is not empty.
    #[inline]
    pub fn take_turn(&mut self) -> usize {
        let index = if self.turn < self.rows.len() { self.turn } else { 0 };
        self.turn = index + 1;
        self.rows[index]
    }

    /// Keeps only the rows that `keep` wants.
    #[inline]
    pub fn retain(&mut self, mut keep: impl FnMut(usize) -> bool) {
        for index in (0..self.rows.len()).rev() {
            let row = self.rows[index];
            if !keep(row) {
                self.remove(row);
            }
        }
    }

    /// Gives back the memory for rows from `len` on, none of which is a member.
    pub fn shrink_to(&mut self, len: usize) {
        self.places.truncate(len);
        self.places.shrink_to(len);
        self.rows.shrink_to(len);
    }
}
