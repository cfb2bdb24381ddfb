# From the repository's root: docker build -f deploy/Dockerfile -t evenkeel:0.1.0 .
FROM rust:1.95-bookworm AS build
WORKDIR /source
COPY . .
RUN cargo install --locked --path cli --root /usr/local

FROM debian:bookworm-slim
RUN apt-get update \
    && apt-get install --yes --no-install-recommends ca-certificates libssl3 tzdata \
    && rm -rf /var/lib/apt/lists/* \
    && install -d -o 65532 -g 65532 /var/lib/evenkeel
COPY --from=build /usr/local/bin/evenkeel /usr/local/bin/
USER 65532:65532
WORKDIR /var/lib/evenkeel
EXPOSE 8080
ENTRYPOINT ["evenkeel"]
CMD ["serve", "--listen", "0.0.0.0:8080"]
