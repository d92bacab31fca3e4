//! AutoDist's protobuf messages (package `autodist.proto`).

use prost::Message;
use rankwise_engine::error;

use super::resolve::is_pattern;
use super::{AllReduceSynchronizer, Compressor, Node, PSSynchronizer, Strategy, Synchronizer};
use crate::CollectiveCommunication::{self, AUTO, NCCL, RING};
use crate::{Error, Result};

/// Each stands at its number.
const SPECS: [CollectiveCommunication; 3] = [AUTO, NCCL, RING];
const COMPRESSORS: [Compressor; 3] =
    [Compressor::NoneCompressor, Compressor::HorovodCompressor, Compressor::HorovodCompressorEF];

#[derive(Message)]
struct StrategyMessage {
    #[prost(string, tag = "1")]
    id: String,
    #[prost(string, tag = "2")]
    path: String,
    #[prost(message, repeated, tag = "3")]
    node_config: Vec<NodeMessage>,
    #[prost(message, optional, tag = "4")]
    graph_config: Option<GraphMessage>,
}

#[derive(Message)]
struct GraphMessage {
    #[prost(string, repeated, tag = "1")]
    replicas: Vec<String>,
}

#[derive(Message)]
struct NodeMessage {
    #[prost(string, tag = "1")]
    var_name: String,
    #[prost(oneof = "EitherMessage", tags = "2, 3")]
    synchronizer: Option<EitherMessage>,
    #[prost(string, tag = "4")]
    partitioner: String,
    #[prost(message, repeated, tag = "5")]
    part_config: Vec<NodeMessage>,
}

#[derive(prost::Oneof)]
enum EitherMessage {
    #[prost(message, tag = "2")]
    Server(ServerMessage),
    #[prost(message, tag = "3")]
    AllReduce(AllReduceMessage),
}

#[derive(Message)]
struct ServerMessage {
    #[prost(string, tag = "1")]
    reduction_destination: String,
    #[prost(bool, tag = "2")]
    local_replication: bool,
    #[prost(bool, tag = "3")]
    sync: bool,
    #[prost(int32, tag = "4")]
    staleness: i32,
}

/// An enum is sent as an `int32` is.
#[derive(Message)]
struct AllReduceMessage {
    #[prost(int32, tag = "1")]
    spec: i32,
    #[prost(int32, tag = "2")]
    compressor: i32,
    #[prost(int32, tag = "3")]
    group: i32,
}

impl From<&PSSynchronizer> for ServerMessage {
    fn from(synchronizer: &PSSynchronizer) -> Self {
        let PSSynchronizer { reduction_destination, local_replication, sync, staleness } =
            synchronizer.clone();
        Self { reduction_destination, local_replication, sync, staleness }
    }
}

impl ServerMessage {
    fn read(self) -> PSSynchronizer {
        let Self { reduction_destination, local_replication, sync, staleness } = self;
        PSSynchronizer { reduction_destination, local_replication, sync, staleness }
    }
}

impl From<&AllReduceSynchronizer> for AllReduceMessage {
    fn from(&AllReduceSynchronizer { spec, compressor, group }: &AllReduceSynchronizer) -> Self {
        let spec = SPECS.iter().take_while(|&&other| other != spec).count() as i32;
        let compressor =
            COMPRESSORS.iter().take_while(|&&other| other != compressor).count() as i32;
        Self { spec, compressor, group }
    }
}

impl AllReduceMessage {
    fn read(self) -> Result<AllReduceSynchronizer, String> {
        fn choose<T: Copy>(field: &str, number: i32, choices: &[T]) -> Result<T, String> {
            let choice = usize::try_from(number).ok().and_then(|index| choices.get(index));
            choice.copied().ok_or_else(|| format!("there is no {field} with the number {number}"))
        }
        Ok(AllReduceSynchronizer {
            spec: choose("spec", self.spec, &SPECS)?,
            compressor: choose("compressor", self.compressor, &COMPRESSORS)?,
            group: self.group,
        })
    }
}

impl From<&Node> for NodeMessage {
    fn from(node: &Node) -> Self {
        Self {
            var_name: node.var_name.clone(),
            synchronizer: node.synchronizer.as_ref().map(|synchronizer| match synchronizer {
                Synchronizer::PS(server) => EitherMessage::Server(server.into()),
                Synchronizer::AllReduce(reduce) => EitherMessage::AllReduce(reduce.into()),
            }),
            partitioner: node.partitioner.clone(),
            part_config: node.part_config.iter().map(Self::from).collect(),
        }
    }
}

impl NodeMessage {
    fn read(self) -> Result<Node> {
        let Self { var_name, synchronizer, partitioner, part_config } = self;
        let synchronizer = synchronizer.map(|synchronizer| match synchronizer {
            EitherMessage::Server(server) => Ok(server.read().into()),
            EitherMessage::AllReduce(reduce) => reduce.read().map(Synchronizer::from),
        });
        Ok(Node {
            synchronizer: synchronizer
                .transpose()
                .map_err(|why| error::variable(&var_name, why))?,
            part_config: part_config.into_iter().map(Self::read).collect::<Result<_>>()?,
            var_name,
            partitioner,
        })
    }
}

fn damaged(cause: impl std::fmt::Display) -> Error {
    error::strategy(format!("it is damaged, or is not AutoDist's protobuf: {cause}"))
}

impl PSSynchronizer {
    /// Encodes this synchronizer as AutoDist's `PSSynchronizer` protobuf message.
    pub fn encode(&self) -> Vec<u8> {
        ServerMessage::from(self).encode_to_vec()
    }

    /// Decodes AutoDist's `PSSynchronizer` protobuf message.
    pub fn decode(bytes: &[u8]) -> Result<Self> {
        Ok(ServerMessage::decode(bytes).map_err(damaged)?.read())
    }
}

impl AllReduceSynchronizer {
    /// Encodes this synchronizer as AutoDist's `AllReduceSynchronizer` protobuf message.
    pub fn encode(&self) -> Vec<u8> {
        AllReduceMessage::from(self).encode_to_vec()
    }

    /// Decodes AutoDist's `AllReduceSynchronizer` protobuf message.
    pub fn decode(bytes: &[u8]) -> Result<Self> {
        AllReduceMessage::decode(bytes).map_err(damaged)?.read().map_err(error::strategy)
    }
}

impl Strategy {
    /// Encodes the strategy as AutoDist's binary protobuf. It fails if the strategy has patterns, a default or no
    /// replicas; [`spelled_out`](Self::spelled_out) converts such a strategy.
    pub fn encode(&self) -> Result<Vec<u8>> {
        let has_pattern = self.node_config.iter().any(|node| is_pattern(&node.var_name));
        if has_pattern || self.default.is_some() || self.replicas.is_empty() {
            return Err(error::strategy(
                "protobuf needs the replicas, and has no patterns or default",
            ));
        }
        let message = StrategyMessage {
            id: self.id.clone(),
            path: self.path.clone(),
            node_config: self.node_config.iter().map(NodeMessage::from).collect(),
            graph_config: Some(GraphMessage { replicas: self.replicas.clone() }),
        };
        Ok(message.encode_to_vec())
    }

    /// Decodes a strategy from AutoDist's binary protobuf. It fails if the message is damaged or lists no replicas.
    pub fn decode(bytes: &[u8]) -> Result<Self> {
        let StrategyMessage { id, path, node_config, graph_config } =
            StrategyMessage::decode(bytes).map_err(damaged)?;
        // They come last, so a file that is cut short between two nodes lacks them.
        let replicas = graph_config.map(|graph| graph.replicas).filter(|list| !list.is_empty());
        let replicas = replicas.ok_or_else(|| damaged("it ends before its replicas"))?;
        let node_config = node_config.into_iter().map(NodeMessage::read).collect::<Result<_>>()?;
        Ok(Self { id, path, node_config, default: None, replicas })
    }
}
