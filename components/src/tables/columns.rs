//! Tables whose columns all have the same length.

use std::ops::{Deref, DerefMut};

/// One column. It reads as a slice, and only its table can resize it.
///
/// Views skip bounds checks on that ground. So a column has no default, which would let anybody
/// leave an empty one in its place:
///
/// ```compile_fail,E0277
/// let mut endpoints = tickwire_components::tables::endpoints::Endpoints::default();
/// drop(std::mem::take(&mut endpoints.route));
/// ```
pub struct Column<T>(pub(super) Vec<T>);

impl<T> Deref for Column<T> {
    type Target = [T];

    #[inline]
    fn deref(&self) -> &[T] {
        &self.0
    }
}

impl<T> DerefMut for Column<T> {
    #[inline]
    fn deref_mut(&mut self) -> &mut [T] {
        &mut self.0
    }
}

/// Defines a table from its columns, each with the value that a fresh row has, and its other fields.
///
/// It also defines a view, whose columns are slices that the compiler knows to be equally long. One
/// bounds check then serves a whole row, which is what makes columns as cheap as a struct.
macro_rules! table {
    (
        $(#[$doc:meta])*
        pub struct $Table:ident, viewed as $View:ident {
            $($(#[$column_doc:meta])* $column:ident: $Type:ty = $fresh:expr,)*
        }
        beside {
            $($(#[$field_doc:meta])* $visibility:vis $field:ident: $Field:ty,)*
        }
    ) => {
        $(#[$doc])*
        pub struct $Table {
            $($(#[$column_doc])* pub $column: $crate::tables::columns::Column<$Type>,)*
            $($(#[$field_doc])* $visibility $field: $Field,)*
            rows: usize,
        }

        impl Default for $Table {
            fn default() -> Self {
                Self {
                    $($column: $crate::tables::columns::Column(Vec::new()),)*
                    $($field: Default::default(),)*
                    rows: 0,
                }
            }
        }

        #[doc = concat!("The columns of [`", stringify!($Table), "`], for a path that touches several.")]
        pub struct $View<'a> {
            $($(#[$column_doc])* pub $column: &'a mut [$Type],)*
        }

        impl $Table {
            /// The columns, as equally long slices.
            #[inline(always)]
            pub fn view(&mut self) -> $View<'_> {
                let rows = self.rows;
                // SAFETY: `reset` alone resizes the columns, and raises `rows` once it has grown them all.
                unsafe { $View { $($column: self.$column.get_unchecked_mut(..rows),)* } }
            }

            /// Gives a row its fresh values, first growing the table to hold it.
            fn reset(&mut self, row: usize) {
                for row in self.rows.min(row)..=row {
                    $($crate::tables::set(&mut self.$column.0, row, $fresh);)*
                }
                self.rows = self.rows.max(row + 1);
            }
        }
    };
}
pub(super) use table;
