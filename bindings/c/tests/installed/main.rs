//! C and C++ programs, built against an installed copy of the library and run on the simulator.
//!
//! They need cc, c++, nm, readelf, pkg-config, cmake and valgrind.

mod benchmark;
mod copies;
mod package;
mod prefix;
mod run;
mod stories;
