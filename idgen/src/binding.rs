//! Ids as parameters and columns of sqlx.

use evenkeel_store::sqlx::{self, Database, Decode, Encode, Type, encode::IsNull, error::BoxDynError};

use crate::{Id, Ulid};

macro_rules! stored_as {
    ($id:ty, $column:ty, $write:expr, $read:expr) => {
        impl<DB: Database> Type<DB> for $id
        where
            $column: Type<DB>,
        {
            fn type_info() -> DB::TypeInfo {
                <$column>::type_info()
            }

            fn compatible(found: &DB::TypeInfo) -> bool {
                <$column>::compatible(found)
            }
        }

        impl<'q, DB: Database> Encode<'q, DB> for $id
        where
            $column: Encode<'q, DB>,
        {
            fn encode_by_ref(&self, buffer: &mut DB::ArgumentBuffer) -> Result<IsNull, BoxDynError> {
                <$column as Encode<'q, DB>>::encode($write(*self), buffer)
            }
        }

        impl<'r, DB: Database> Decode<'r, DB> for $id
        where
            $column: Decode<'r, DB>,
        {
            fn decode(value: <DB as sqlx::Database>::ValueRef<'r>) -> Result<Self, BoxDynError> {
                Ok($read(<$column as Decode<'r, DB>>::decode(value)?)?)
            }
        }

        #[cfg(feature = "postgres")]
        impl sqlx::postgres::PgHasArrayType for $id {
            fn array_type_info() -> sqlx::postgres::PgTypeInfo {
                <$column>::array_type_info()
            }

            fn array_compatible(found: &sqlx::postgres::PgTypeInfo) -> bool {
                <$column>::array_compatible(found)
            }
        }
    };
}

stored_as!(Id, i64, Id::get, Id::try_from);
stored_as!(Ulid, String, |id: Ulid| id.to_string(), |text: String| text.parse::<Ulid>());
