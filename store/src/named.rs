//! Enums that are stored, printed and parsed by name.

/// Declares an enum whose variants have one name each, in SQL, in JSON and on a command line.
#[macro_export]
#[doc(hidden)]
macro_rules! named {
    ($(#[$meta:meta])* $visibility:vis enum $enum:ident { $($(#[$doc:meta])* $variant:ident = $name:literal,)+ }) => {
        $(#[$meta])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, ::serde::Serialize, ::serde::Deserialize)]
        $visibility enum $enum {
            $($(#[$doc])* #[serde(rename = $name)] $variant,)+
        }

        impl $enum {
            /// All of them.
            $visibility const ALL: &[Self] = &[$(Self::$variant),+];

            /// Its name.
            $visibility fn name(self) -> &'static str {
                match self {
                    $(Self::$variant => $name,)+
                }
            }
        }

        impl ::std::fmt::Display for $enum {
            fn fmt(&self, f: &mut ::std::fmt::Formatter<'_>) -> ::std::fmt::Result {
                f.pad(self.name())
            }
        }

        impl ::std::str::FromStr for $enum {
            type Err = $crate::Error;

            fn from_str(text: &str) -> $crate::Result<Self> {
                let found = Self::ALL.iter().copied().find(|one| one.name().eq_ignore_ascii_case(text));
                found.ok_or_else(|| {
                    $crate::Error::Invalid(format!("{} is not one of {}", $crate::quoted(text), [$($name),+].join(", ")))
                })
            }
        }

        impl $crate::Column<'_> for $enum {
            fn read(row: &$crate::Row, index: usize) -> $crate::Result<Option<Self>> {
                row.get::<Option<::std::borrow::Cow<'_, str>>>(index)?.map(|text| text.parse()).transpose()
            }
        }

        impl From<$enum> for $crate::Value<'_> {
            fn from(value: $enum) -> Self {
                value.name().into()
            }
        }
    };
}
