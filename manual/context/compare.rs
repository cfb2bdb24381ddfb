use evenkeel_compare::*;
let (shop_url, billing_url): (&str, &str) = given();
