"""The URLs, checksums and counts of the published datasets."""

from dataclasses import dataclass

HOST = "https://raw.githubusercontent.com"

_PYGCN = "tkipf/pygcn/1600b5b748b3976413d1e307540ccc62605b4d6d"
_FAIRTAG = "lrlbbzl/SubmitFairTAG/84de0763e65543418b991ac5ee5a0455e08995da"
# No branch of TAPE contains these files. The commit is an ancestor of refs/pull/1/head.
_TAPE = "XiaoxinHe/TAPE/331e61664be928847af439b27de661eb8f182205"
_FAGNN = "mengcao327/attack-gnn-fairness/7cec2868d00dccca4ad86190336c85fb5b3cff8b"
_NIFTY = "chirag126/nifty/6c270c5ec736c5138d455609112cf6dfcc63dcca"
_FAIRGNN = "EnyanDai/FairGNN/13cdca7627d7779a2396299cdc8edd3a790db7cc"


@dataclass(frozen=True)
class RemoteFile:
    path: str
    """Relative to HOST: owner/repository/commit/path."""
    sha256: str

    @property
    def name(self) -> str:
        return self.path.rpartition("/")[2]

    @property
    def url(self) -> str:
        return f"{HOST}/{self.path}"


@dataclass(frozen=True, kw_only=True)
class PublishedDataset:
    files: tuple[RemoteFile, ...]
    node_count: int
    edge_count: int
    feature_count: int
    labelled_count: int
    class_count: int = 2
    """The number of classes, which equals the number of groups."""
    group_sizes: tuple[int, ...] | None = None
    words_per_node: int = 0
    """The approximate text length, for time estimates, or 0 for a dataset without texts."""
    generates_text: bool = False
    """Whether texts are generated from the node table, on request."""
    leaking_columns: tuple[str, ...] = ()
    """Columns that leak the label. The strict protocol drops them."""


PUBLISHED_DATASETS = {
    "pokec_z": PublishedDataset(
        files=(
            RemoteFile(
                f"{_FAIRGNN}/dataset/pokec/region_job.csv",
                "62f299e688cc07c29fa36f0d4c0f1c15137bd0fdced5931eec15e724e4bda3cd",
            ),
            RemoteFile(
                f"{_FAIRGNN}/dataset/pokec/region_job_relationship.txt",
                "a34945943c13a8790439c2230bfb00e6573bb82fe781ccc30a295276b825acf8",
            ),
        ),
        node_count=67_796,
        edge_count=617_958,
        feature_count=276,
        labelled_count=10_262,
        words_per_node=110,
        generates_text=True,
    ),
    "pokec_n": PublishedDataset(
        files=(
            RemoteFile(
                f"{_FAIRGNN}/dataset/pokec/region_job_2.csv",
                "2b236a694fe861c826333d5174d8bf779c787072c73c40c185990d93c8ae9a3c",
            ),
            RemoteFile(
                f"{_FAIRGNN}/dataset/pokec/region_job_2_relationship.txt",
                "bab0f431bae94a91a142b03e7f49f53acf981db403d6d38f788cabe51ab17546",
            ),
        ),
        node_count=66_569,
        edge_count=517_047,
        feature_count=265,
        labelled_count=8_797,
        group_sizes=(47_338, 19_231),
        words_per_node=110,
        generates_text=True,
    ),
    "dblp": PublishedDataset(
        files=(
            RemoteFile(
                f"{_FAGNN}/dataset/dblp/dblp.csv",
                "6e20b3936e5c9d95b57d2255776eee2fc492ca071894e072bbbae7699321f659",
            ),
            RemoteFile(
                f"{_FAGNN}/dataset/dblp/dblp_csr_emb.npz",
                "6d1e7067be8fec80b5513d7ab92887e1508948e21fcda897ab7f1fab885d973e",
            ),
            RemoteFile(
                f"{_FAGNN}/dataset/dblp/dblp_relationship.txt",
                "c32edd23c98b53165e981742b696a275bd6b94b62ed5fb22db331d79f7977834",
            ),
        ),
        node_count=20_111,
        edge_count=57_508,
        feature_count=2_530,
        labelled_count=3_196,
        group_sizes=(9_058, 2_022),
    ),
    "german": PublishedDataset(
        files=(
            RemoteFile(
                f"{_NIFTY}/dataset/german/german.csv",
                "49cc549b1ca3f1650e3bdcd8cfce62313c763abfbcbf785d32b07fb76ae078ca",
            ),
            RemoteFile(
                f"{_NIFTY}/dataset/german/german_edges.txt",
                "404d107384e05a14ce9befe04a710d7df0a7492095569dc35ffb5d47742ee300",
            ),
        ),
        node_count=1_000,
        edge_count=21_742,
        feature_count=27,
        labelled_count=1_000,
        group_sizes=(690, 310),
    ),
    "bail": PublishedDataset(
        files=(
            RemoteFile(
                f"{_NIFTY}/dataset/bail/bail.csv",
                "11a7c62be2b7aed7cb069624789755d5f57acc8b69580564e2401b084e2d5faf",
            ),
            RemoteFile(
                f"{_NIFTY}/dataset/bail/bail_edges.txt",
                "c43049fb5d9a0a994fcf4931fb34838716e4bf40e4ae30b9e504d9f4362ca0fe",
            ),
        ),
        node_count=18_876,
        edge_count=311_870,
        feature_count=18,
        labelled_count=18_876,
        group_sizes=(9_317, 9_559),
        leaking_columns=("TIME",),
    ),
    "nba": PublishedDataset(
        files=(
            RemoteFile(
                f"{_FAIRGNN}/dataset/NBA/nba.csv",
                "fe295195cff01f20b785fe9de1e24062123cb146bdae080ce8b3ea8315d45b80",
            ),
            RemoteFile(
                f"{_FAIRGNN}/dataset/NBA/nba_relationship.txt",
                "14c73245e5d6b6457cce7504e2bb0ded6b81155e25bf0e7d23793df7c01b4873",
            ),
        ),
        node_count=403,
        edge_count=10_621,
        feature_count=95,
        labelled_count=313,
        group_sizes=(296, 107),
    ),
    "cora": PublishedDataset(
        files=(
            RemoteFile(
                f"{_PYGCN}/data/cora/cora.cites",
                "ec1a372391b7f0f60a6aff0084e8abd8f19f0faa7e1f2441a41c492042d5945e",
            ),
            RemoteFile(
                f"{_PYGCN}/data/cora/cora.content",
                "b8ebed0fd45e53995abafd1b70cf6a9fcc8f86abc5826d69b97fe6ca46e9c8ee",
            ),
            RemoteFile(
                f"{_FAIRTAG}/data/cora/map.json",
                "9f4d93594d94fbfc82e21ca667c000351a9db9b32875008dc8512486ae6a949a",
            ),
            RemoteFile(
                f"{_FAIRTAG}/data/cora/text.json",
                "a704083e079e8f6ee849336963ef351be151bba02c1aed21bbbb701926177333",
            ),
        ),
        node_count=2_708,
        edge_count=5_278,
        feature_count=1_433,
        labelled_count=2_708,
        class_count=7,
        words_per_node=135,
    ),
    "citeseer": PublishedDataset(
        files=(
            RemoteFile(
                f"{_TAPE}/dataset/CiteSeer-Orig/citeseer.cites",
                "cd9730630eaaa745058c2cd2cce6b9afb79ca71278a479aebec55f4cf5eb7f30",
            ),
            RemoteFile(
                f"{_TAPE}/dataset/CiteSeer-Orig/citeseer_texts.txt",
                "9070723640766aaa09875ce72397a4325feecac968ed9fb44152820b651f1f17",
            ),
            RemoteFile(
                f"{_TAPE}/dataset/CiteSeer-Orig/citeseer.content",
                "de4a3ca98626d77193f27af5c976b981a56080e6273c4e1c05764a95d2143ff8",
            ),
        ),
        node_count=3_186,
        edge_count=4_225,
        feature_count=3_703,
        labelled_count=3_186,
        class_count=6,
        words_per_node=150,
    ),
    "pubmed": PublishedDataset(
        files=(
            RemoteFile(
                f"{_TAPE}/dataset/Pubmed-Diabetes/data/Pubmed-Diabetes.DIRECTED.cites.tab",
                "5f8d710649f2808b2ffe73dfe9ab9ce7b06da2ccfe3fd3d6660520a8e4ae2141",
            ),
            RemoteFile(
                f"{_TAPE}/dataset/Pubmed-Diabetes/data/Pubmed-Diabetes.NODE.paper.tab",
                "41fb276f4bccf91fc1eeaba792ab6b15fe086fbff1cbf995f7bae22b740c90ff",
            ),
            RemoteFile(
                f"{_TAPE}/dataset/Pubmed-Diabetes/pubmed.json",
                "fa0b982cdf6974ae6c2b66756da92f94ce585efa7e2586c543c6940cb51f4d16",
            ),
        ),
        node_count=19_717,
        edge_count=44_324,
        feature_count=500,
        labelled_count=19_717,
        class_count=3,
        words_per_node=250,
    ),
}
