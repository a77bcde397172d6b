//! Numbered pages or slots, each with a count of those who hold it.

#[derive(Clone)]
pub struct Pool {
    holders: Vec<u32>,
    free: Vec<u32>,
}

impl Pool {
    pub fn new(count: usize) -> Self {
        Self { holders: vec![0; count], free: (0..count as u32).rev().collect() }
    }

    pub fn take(&mut self) -> Option<u32> {
        self.free.pop().map(|number| self.share(number))
    }

    pub fn share(&mut self, number: u32) -> u32 {
        self.holders[number as usize] += 1;
        number
    }

    pub fn release(&mut self, number: u32) {
        self.holders[number as usize] -= 1;
        if self.holders[number as usize] == 0 {
            self.free.push(number);
        }
    }

    pub fn is_shared(&self, number: u32) -> bool {
        self.holders[number as usize] > 1
    }

    pub fn free(&self) -> usize {
        self.free.len()
    }
}
