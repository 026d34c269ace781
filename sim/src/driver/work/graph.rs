//! The graphs that captures make. One can be launched if it holds only copies and fills.

use std::collections::HashMap;
use std::sync::Arc;

use super::capture;
use super::copy::Plan;
use super::queue::Op;
use super::stream::StreamRef;
use super::user_object::{UserObject, UserObjects};
use crate::abi::{INVALID_VALUE, NOT_SUPPORTED, Outcome, Ptr, require};
use crate::driver::Driver;
use crate::sys::locked;

const HANDLE_BASE: u64 = 0x6800_0000_0000;

/// Adds a captured copy or fill to a plan. A graph pins nothing, so each launch validates it anew.
pub type Replay = Arc<dyn Fn(&mut Plan, StreamRef) -> Outcome + Send + Sync>;

/// One captured call, or `None` for a kind of work that cannot be replayed.
type Node = Option<Vec<Replay>>;

#[derive(Default)]
pub struct Graphs {
    graphs: HashMap<u64, Graph>,
    made: u64,
    pub(super) user_objects: UserObjects,
}

#[derive(Clone, Default)]
pub struct Graph {
    /// In the order of capture, which satisfies every dependency between streams.
    nodes: Vec<Node>,
    is_instantiated: bool,
    /// Each instantiation holds them too, and so does each launch until it is over.
    pub(super) retained: Vec<Arc<UserObject>>,
}

impl Graphs {
    pub fn add(&mut self, graph: Graph) -> u64 {
        self.made += 1;
        let handle = HANDLE_BASE + self.made * 16;
        self.graphs.insert(handle, graph);
        handle
    }

    pub fn remove(&mut self, handle: u64) {
        self.graphs.remove(&handle);
    }

    pub(super) fn get(&mut self, handle: u64, is_instantiated: bool) -> Outcome<&mut Graph> {
        let graph = self.graphs.get_mut(&handle);
        graph.filter(|it| it.is_instantiated == is_instantiated).ok_or(INVALID_VALUE)
    }
}

impl StreamRef {
    /// Adds a node to the graph that this stream is being captured into.
    pub(super) fn capture(self, node: Node) {
        if let Some(handle) = self.driver.captures.graph_of(self) {
            locked(&self.driver.graphs).graphs.entry(handle).and_modify(|it| it.nodes.push(node));
        }
    }
}

/// Nodes have no handles, so only their number can be asked for.
pub fn nodes(driver: &Driver, graph: u64, nodes: Ptr<u64>, count: Ptr<usize>) -> Outcome {
    let number = locked(&driver.graphs).get(graph, false)?.nodes.len();
    require(nodes.is_null() || number == 0, NOT_SUPPORTED)?;
    count.set(number)
}

pub fn instantiate(driver: &Driver, out: Ptr<u64>, graph: u64, _flags: u64) -> Outcome {
    let mut graphs = locked(&driver.graphs);
    let graph = out.check().and(graphs.get(graph, false))?.clone();
    out.set(graphs.add(Graph { is_instantiated: true, ..graph }))
}

/// Queues every node or none.
pub fn launch(driver: &'static Driver, graph: u64, stream: u64) -> Outcome {
    let stream_ref = driver.stream_ref(stream)?;
    let Graph { nodes, retained, .. } = locked(&driver.graphs).get(graph, true)?.clone();
    let plan = |node: Node| {
        let mut plan = Plan::default();
        node.ok_or(NOT_SUPPORTED)?.iter().try_for_each(|replay| replay(&mut plan, stream_ref))?;
        Ok(plan)
    };
    let plans = nodes.into_iter().map(plan).collect::<Outcome<Vec<_>>>()?;
    plans.into_iter().try_for_each(|plan| plan.submit(stream_ref))?;
    if !retained.is_empty() {
        stream_ref.submit(Op::Report(Box::new(|_| drop(retained))))?;
    }
    Ok(())
}

pub fn destroy<const IS_INSTANTIATED: bool>(driver: &Driver, graph: u64) -> Outcome {
    let mut graphs = locked(&driver.graphs);
    graphs.get(graph, IS_INSTANTIATED)?;
    graphs.remove(graph);
    Ok(())
}

/// A capture's id is its graph's handle. The next node's dependencies are reported as none.
#[allow(clippy::too_many_arguments, reason = "the signature is the driver's")]
pub fn capture_info(
    driver: &'static Driver,
    stream: u64,
    status: Ptr<u32>,
    id: Ptr<u64>,
    graph: Ptr<u64>,
    nodes: Ptr<u64>,
    edges: Ptr<u64>,
    count: Ptr<usize>,
) -> Outcome {
    capture::status(driver, stream, status)?;
    if let Some(handle) = driver.captures.graph_of(driver.find_stream_ref(stream)?) {
        [id, graph].into_iter().for_each(|out| out.set_unless_null(handle));
        [nodes, edges].into_iter().for_each(|out| out.set_unless_null(0));
        count.set_unless_null(0);
    }
    Ok(())
}

/// [`capture_info`] as it was before 12.3, with no edges.
pub fn capture_info_v2(
    driver: &'static Driver,
    stream: u64,
    status: Ptr<u32>,
    id: Ptr<u64>,
    graph: Ptr<u64>,
    nodes: Ptr<u64>,
    count: Ptr<usize>,
) -> Outcome {
    Ptr::lend(0, |edges| capture_info(driver, stream, status, id, graph, nodes, edges, count))
}
